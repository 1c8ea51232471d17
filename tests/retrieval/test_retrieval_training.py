"""Training: it learns, resumes, and stops when it must."""

import errno
import json
import os
import runpy
import shutil
import signal
from pathlib import Path

import pytest
import torch
from peft import AutoPeftModelForCausalLM
from retrieval_cases import QUICK, save_model, save_rows
from safetensors.torch import load_file
from support.models import relative_error
from support.registered import described
from support.runs import metrics_of, refusal

from saltus import SaltusError
from saltus.adapt import fitting, train_retriever
from saltus.adapt.recipe import OptimizerSettings, read_recipe
from saltus.adapt.retriever import losses
from saltus.adapt.retriever.recipe import Contrast, RetrieverRecipe
from saltus.retrieval import beir, metrics
from saltus.retrieval.choosing import index_of
from saltus.retrieval.index import Hit
from saltus.retrieval.saved import load_retriever
from saltus.retrieval.settings import Compute, Encoding

pytestmark = pytest.mark.integration

ROOT = Path(__file__).parents[2]


@pytest.fixture
def train(beir_folder, tmp_path):
    def run(changes, name="run", **options):
        changes = QUICK | {"data.folder": beir_folder} | changes
        return train_retriever("csplade", changes, out=tmp_path / name, **options).parent

    return run


def quality(folder, run):
    data = beir.read_collection(folder, "test")
    index = index_of(data.corpus, run)
    return metrics.means({key: index.search(text, 10) for key, text in data.queries.items()}, data.judgements)


def weights_of(run):
    return torch.cat([own.flatten() for own in load_file(run / "retriever/model.safetensors").values()])


@pytest.mark.parametrize("variant", ["plain", "echo", "bidirectional"])
def test_it_learns_what_no_shared_word_tells(variant, train, beir_folder, retriever_run):
    run = retriever_run if variant == "echo" else train({"encoder.variant": variant, "train.updates": 80})
    assert quality(beir_folder, run)["MRR@10"] > 0.85 and quality(beir_folder, None)["MRR@10"] < 0.5


def test_the_regulariser_thins_the_vectors_until_a_collapse_stops_the_run(train, tmp_path):
    heavy = {"train": {"query_flops": 100, "document_flops": 100, "updates": 300, "learning_rate": 0.03}}
    with pytest.raises(SaltusError, match="has collapsed"):
        train(heavy)
    terms = [row["document_terms"] for row in metrics_of(tmp_path / "run")[6:]]
    assert terms[-1] < terms[0] / 10 and not (tmp_path / "run/retriever").exists()


def test_the_loss_and_its_gradient_in_one_pass_or_several(retriever_run):
    corpus = {"a": "the fox", "b": "old fox ran", "c": "the hen", "d": "far owl", "e": "toad"}
    data = beir.Collection(corpus, {"p": "kit", "q": "chick"}, {"p": {"a": 1, "b": 1, "d": 0}, "q": {"c": 1}})
    settings = Contrast(
        updates=4, ramp=0.5, query_flops=0.4, document_flops=0.8, temperature=9, negatives=2, depth=2
    )
    mined = {"p": "abd", "q": "cabe"}
    gradients = []
    for tokens in (None, 8):
        encoder = load_retriever(retriever_run, Encoding(variant="echo"), Compute(batch_tokens=tokens))
        model = encoder.network.model.requires_grad_(True)
        phase = losses.contrast(encoder, data, lambda q, k: [Hit(n, 1) for n in mined[q]], settings, 0)
        found = phase.backward(0)
        gradients.append(torch.cat([weight.grad.flatten() for weight in model.parameters()]))
    assert relative_error(*gradients) < 1e-4
    queries = torch.tensor(encoder.queries(["kit", "chick"]).toarray())
    documents = torch.tensor(encoder.documents([corpus[name] for name in "abcd"]).toarray())
    p, q = queries @ documents.T / 9
    # Whichever of its two answers the first query drew, the other is not among its negatives.
    either = [float(-p[[own, 2, 3]].log_softmax(0)[0] - q.log_softmax(0)[2]) / 2 for own in (0, 1)]
    assert found["ranking"] in [pytest.approx(loss, rel=1e-3) for loss in either]
    penalty = (0.4 * queries.mean(0).square().sum() + 0.8 * documents.mean(0).square().sum()) / 4
    assert found["penalty"] == pytest.approx(float(penalty), rel=1e-4)


def test_schedules_and_epochs():
    rates = {
        name: [OptimizerSettings(learning_rate=4, schedule=name, warmup=0.25).rate(at, 4) for at in range(4)]
        for name in ("cosine", "linear", "constant")
    }
    assert rates["cosine"] == pytest.approx([2, 4, 3, 1]) and rates["constant"] == [2, 4, 4, 4]
    assert rates["linear"] == pytest.approx([2, 4, 8 / 3, 4 / 3])
    first, second = (
        [n for at in range(start, start + 3) for n in fitting.batch_at(at, 3, 8, 0)] for start in (0, 3)
    )
    assert sorted(first) == sorted(second) == list(range(8)) and first != second


@pytest.mark.parametrize("how", ["interrupt", "crash"])
def test_a_resumed_run_equals_an_unbroken_one(how, train, monkeypatch, tmp_path):
    changes, batch_at, calls = {"output.checkpoint_every": 2}, losses.batch_at, []
    whole = train(changes, "whole")

    def breaking(*arguments):
        calls.append(arguments)
        if len(calls) in (4, 8, 12):
            signal.raise_signal(signal.SIGINT) if how == "interrupt" else 1 / 0
        return batch_at(*arguments)

    monkeypatch.setattr(losses, "batch_at", breaking)
    for _ in range(3):
        with pytest.raises((KeyboardInterrupt, ZeroDivisionError)):
            train(changes, resume=True)
    train_retriever(run := tmp_path / "run", resume=True)
    assert torch.equal(weights_of(run), weights_of(whole)) and len(calls) == 12 + 3
    assert [row["loss"] for row in metrics_of(run)] == [row["loss"] for row in metrics_of(whole)]


def test_a_full_disk_or_a_damaged_checkpoint_leaves_the_one_before(train, monkeypatch, tmp_path):
    changes, save_file, run = {"output.checkpoint_every": 2}, fitting.save_file, tmp_path / "run"
    whole = train(changes, "whole")

    def filling(tensors, path):
        if "update-000010" in str(path):
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        save_file(tensors, path)

    with monkeypatch.context() as patch, pytest.raises(SaltusError, match="No space left"):
        patch.setattr(fitting, "save_file", filling)
        train(changes)
    earlier, last = sorted((run / "checkpoints").iterdir())
    assert (earlier.name, last.name) == ("update-000006", "update-000008")
    for name, text, said in [
        ("optimizer.safetensors", "", "move it away"),
        ("weights.safetensors", "", "move it away"),
        ("state.json", '{"format": 2}', "newer Saltus"),
    ]:
        (last / name).write_text(text)
        with pytest.raises(SaltusError, match=said):
            train(changes, resume=True)
    shutil.rmtree(last)
    assert torch.equal(weights_of(train(changes, resume=True)), weights_of(whole))
    assert [row["update"] for row in metrics_of(run)] == list(range(1, 13))


def test_the_gradient_is_clipped_and_the_weights_decay():
    weight = torch.tensor([2.0, 2.0], requires_grad=True)

    def backward(update):
        (loss := 4 * weight[0]).backward()
        return {"loss": loss.item()}

    steps = OptimizerSettings(learning_rate=0.1, max_grad_norm=0.5, weight_decay=1)
    assert fitting.run_phase({"weight": weight}, fitting.Phase("train", 1, steps, backward)) == 8
    assert weight.grad.tolist() == pytest.approx([0.5, 0]) and weight.tolist() == pytest.approx([1.7, 1.8])


def test_other_negatives_are_other_data_and_a_lower_rate_is_the_same_run(train, tmp_path):
    (mined := tmp_path / "mined").write_text("q0 Q0 hen#1 1 1 x")
    own = {"data.negatives": mined, "adaptation.updates": 0, "train.schedule": "constant", "train.updates": 1}
    train(own)
    run = train(own | {"train.updates": 2, "train.learning_rate": 1e-4}, resume=True)
    assert [row["learning_rate"] for row in metrics_of(run)] == [5e-3, 1e-4]
    mined.write_text("q0 Q0 owl#1 1 1 x")
    with pytest.raises(SaltusError, match="data has changed"):
        train(own | {"train.updates": 3}, resume=True)


def test_the_engines_keys_change_only_the_cost(train):
    own = {"adaptation.updates": 0, "train.updates": 2, "data.split": "dev", "train.negatives": 0}
    sparing = {"engine.checkpoint_activations": True, "engine.cache_gb": 0}
    plain, spared = (metrics_of(train(own | more, name)) for name, more in {"a": {}, "b": sparing}.items())
    assert [row["loss"] for row in spared] == pytest.approx([row["loss"] for row in plain], rel=1e-4)
    assert metrics_of(train(own | {"data.split": "test"}))[0]["loss"] != plain[0]["loss"]


def test_a_run_is_not_overwritten_or_resumed_as_another(train, beir_folder, tmp_path):
    own = {"data.folder": shutil.copytree(beir_folder, tmp_path / "data"), "train.updates": None}
    assert len(metrics_of(train(own | {"train.epochs": 0.5}))) == 6 + 3
    with pytest.raises(SaltusError, match="already holds a run"):
        train(own)
    with pytest.raises(SaltusError, match="seed = 0, not 1"):
        train(own | {"seed": 1}, resume=True)
    with (tmp_path / "data/corpus.jsonl").open("a") as file:
        file.write('{"_id": "new", "text": "the"}\n')
    with pytest.raises(SaltusError, match="data has changed"):
        train(own, resume=True)


def test_a_loss_that_is_not_finite_is_not_applied(train, monkeypatch, tmp_path):
    monkeypatch.setattr(losses, "flops", lambda vectors: vectors.sum() * torch.nan)
    with pytest.raises(SaltusError, match=r"not finite.*train\.learning_rate"):
        train({"adaptation.updates": 0})
    assert [path.name for path in (tmp_path / "run").iterdir() if path.name != ".lock"] == []


def test_own_text_own_negatives_and_a_start(train, tmp_path):
    text = save_rows(tmp_path / "text.jsonl", {"1": "the the the"})
    adapted = train({"data.text": text, "train.updates": 0, "adaptation.updates": 20}, "adapted")
    assert metrics_of(adapted)[-1]["plain"] < 3
    started = train({"start": adapted, "train.updates": 0, "adaptation.updates": 0})
    assert torch.equal(weights_of(started), weights_of(adapted))
    (mined := tmp_path / "mined").write_text(
        "".join(f"q{at} Q0 fox#1 1 1 x\nq{at} Q0 hen#1 2 0 x\n" for at in range(48))
    )
    alone = {"train.queries": 1, "adaptation.updates": 0, "train.temperature": 1000}
    assert all(row["ranking"] > 0 for row in metrics_of(train(alone | {"data.negatives": mined}, "with")))
    assert not any(row["ranking"] for row in metrics_of(train(alone | {"train.negatives": 0}, "without")))
    mined.write_text("q0 Q0 yeti 1 1 x")
    for changes, said in [
        ({"data.negatives": mined}, "'yeti'"),
        ({"start": adapted, "model.name": "tiny"}, "another"),
    ]:
        with pytest.raises(SaltusError, match=said):
            train(changes, "refused")


@pytest.mark.parametrize("kind", ["qwen3", "gpt2"])
def test_the_result_is_a_standard_adapter(kind, train, tmp_path):
    base = save_model(tmp_path / "base", kind)
    whole = {"encoder.variant": "plain", "encoder.query_terms": None}
    run = train({"model.name": str(base), "model.top_layers": 1} | whole)
    assert {path.suffix for path in run.rglob("*.*")} <= {
        ".json",
        ".jsonl",
        ".jinja",
        ".md",
        ".safetensors",
        ".toml",
        "",
    }
    encoder, model = load_retriever(run), AutoPeftModelForCausalLM.from_pretrained(run / "retriever").eval()
    row = torch.tensor([encoder.row(encoder.tokenize(["the old fox"])[0])])
    found = torch.tensor(encoder.queries(["the old fox"]).toarray()[0])
    assert relative_error(found, model(row).logits[0, 1:].amax(0).relu().log1p()) < 1e-4
    with model.disable_adapter():
        assert relative_error(found, model(row).logits[0, 1:].amax(0).relu().log1p()) > 1e-2
    moved = load_retriever(
        shutil.copytree(run / "retriever", tmp_path / "moved"), None, Compute(dtype="bfloat16")
    )
    assert moved.identity == encoder.identity and moved.queries(["the old fox"]).nnz
    save_model(base, kind, initializer_range=0.1)
    assert load_retriever(run).identity != encoder.identity


def test_a_strangers_adapter_imports_and_unpickles_nothing(train, tmp_path, monkeypatch):
    base = save_model(tmp_path / "base")
    run = train({"model.name": str(base), "model.top_layers": 1, "adaptation.updates": 0, "train.updates": 0})
    (tmp_path / "planted.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    monkeypatch.syspath_prepend(tmp_path)
    config = json.loads((file := run / "retriever/adapter_config.json").read_text())
    for change in ({"megatron_config": {"a": 1}, "megatron_core": "planted"}, {"peft_type": "XLORA"}):
        file.write_text(json.dumps(config | change))
        with pytest.raises(SaltusError, match="no plain"):
            load_retriever(run)
    assert not (tmp_path / "ran").exists()
    file.write_text(json.dumps(config))
    torch.save(load_file(base / "model.safetensors"), base / "pytorch_model.bin")
    (base / "model.safetensors").unlink()
    for load in (lambda: load_retriever(run), lambda: train({"model.name": str(base)}, "other")):
        with pytest.raises(SaltusError, match="pickle"):
            load()


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["llama", "gpt2"])
def test_quantised_weights(kind, train, tmp_path):
    run = train({"model.name": str(save_model(tmp_path / "base", kind)), "encoder.variant": "plain"})
    encoders = [load_retriever(run, Encoding(bits=bits)) for bits in (None, 8, 4)]
    exact, eight, four = (
        torch.tensor(own.documents(["the old fox ran far away"]).toarray()) for own in encoders
    )
    assert 0 < relative_error(eight, exact) < relative_error(four, exact) < 0.4
    sizes = [sum(weight.nbytes for weight in own.network.model.parameters()) for own in encoders]
    assert sizes[0] > sizes[1] > sizes[2] and len({own.identity for own in encoders}) == 3


@pytest.mark.parametrize(
    ("arguments", "said"),
    [
        ("retriever train csplade", "--data FOLDER"),
        ("retriever train csplad", "did you mean 'csplade'"),
        ("retriever train lake", "is for `saltus train`"),
        ("retriever train csplade --data nowhere", "not a BEIR folder"),
        ("retriever train csplade --set encoder.varient=echo", "did you mean 'encoder.variant'"),
        ("retriever train csplade --set encoder.bits=3", "4 or 8"),
        ("retriever train csplade --data here --set data.generated=8", "to use your own, leave it out"),
        ("retriever train csplade --set adaptation.loss=./planted.py:f", "unknown adaptation loss"),
        ("train csplade", "is for `saltus retriever train`"),
    ],
)
def test_a_faulty_command(arguments, said, capsys):
    assert said in refusal(capsys, *arguments.split())


def test_the_bundled_recipes(tmp_path):
    recipes = {
        name: read_recipe(RetrieverRecipe, name, {})
        for name in ("csplade", "csplade_1b", "csplade_8b", "logprob_echo")
    }
    assert [name for name in recipes if "not_run" in described()[name]] == ["csplade_1b", "csplade_8b"]
    large = recipes["csplade_8b"]
    assert large.train.queries * (1 + large.train.negatives) == 512 and large.about.source == "paper"
    (tmp_path / "mine.toml").write_text('extends = "csplade"\n[data]\nfolder = "beside"')
    assert (
        read_recipe(RetrieverRecipe, tmp_path / "mine.toml", {}).data.folder == tmp_path.resolve() / "beside"
    )


def test_the_benchmark(beir_folder, tmp_path, monkeypatch, capsys):
    base = save_model(tmp_path / "base")
    changes = [f"model.name={base}", "model.top_layers=1", "adaptation.updates=2", "train.updates=2"]
    options = [f"--out={tmp_path / 'out'}", "--dense=", "--json", *(f"--set={change}" for change in changes)]
    monkeypatch.setattr("sys.argv", ["", str(beir_folder), *options, "--only", "plain"])
    runpy.run_path(str(ROOT / "benchmarks/retriever_quality.py"), run_name="__main__")
    result = json.loads(capsys.readouterr().out)
    assert result["test"] == [8, 24] and result["bm25"]["lead"] == [0, 0, 0]
    # The benchmark's stored trunks and indexes give what the commands give.
    assert result["plain, idf"]["MRR@10"] == pytest.approx(
        quality(tmp_path / "out/test", tmp_path / "out/plain")["MRR@10"]
    )


def test_a_generated_collection_can_be_learned(tmp_path):
    changes = QUICK | {"data.generated": 16, "train.negatives": 0, "train.updates": 30}
    rows = metrics_of(train_retriever("csplade", changes, out=tmp_path).parent)
    assert rows[-1]["ranking"] < rows[6]["ranking"] / 2
