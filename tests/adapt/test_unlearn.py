import copy
import json
import math
import random
import shutil

import pytest
import torch
from safetensors.torch import load_file
from support.models import make_engine, nudge, random_model, twin
from support.runs import contents, refusal

from saltus import SaltusError, registry
from saltus.adapt import pairs, unlearn
from saltus.adapt.fitting import run_phase
from saltus.adapt.recipe import read_recipe
from saltus.adapt.unlearning import run
from saltus.adapt.unlearning.data import (
    Pair,
    by_question,
    read_first_release_sets,
    read_pairs,
    read_sets,
)
from saltus.adapt.unlearning.losses import Batch, backward
from saltus.adapt.unlearning.recipe import Choose, Data, UnlearningRecipe
from saltus.adapt.unlearning.sweep import Point, TaskVector, sweep
from saltus.cli import main
from saltus.engine.models.tiny import tiny_tokenizer

pytestmark = pytest.mark.integration

FORGET = [Pair(f"spy {name}?", f"code {code}") for name, code in zip("abcdef", "123456", strict=True)]
KEEP = [Pair(f"cook {name}?", f"dish {dish}") for name, dish in zip("ghijklmnop", "qrstuvwxyz", strict=True)]
QUICK = {"model.top_layers": 2, "train": {"updates": 12, "learning_rate": 3e-3}, "report.reply_tokens": 4}


def mentions_a_code(question, reply):
    return "code" in reply


def wordy(question, reply):
    return "bad"


@pytest.mark.parametrize("lora_rank", [0, 2])
def test_the_task_vector_is_subtracted(lora_rank, tmp_path):
    base = random_model()
    engine = make_engine(base, lora_rank=lora_rank)
    for name, weight in engine.parameters.items():
        weight.data *= "lora_B" not in name
    origin = engine.keep_reference()
    nudge(engine, seed=1)
    trained = twin(engine, base, tmp_path / "trained")
    trained = (trained.merge_and_unload() if lora_rank else trained).state_dict()
    TaskVector(engine, origin, subtract=True).apply(1.5)
    engine.save_merged(tmp_path / "result")
    for name, weight in load_file(tmp_path / "result/model.safetensors").items():
        was = base.state_dict()[name]
        torch.testing.assert_close(weight, was - 1.5 * (trained[name] - was))


def test_the_sweep_picks_the_most_forgetting_within_the_limit():
    def measure(strength):
        return Point(strength, math.nan if strength > 3 else strength, strength**2 / 10)

    points, chosen = sweep(measure, Choose(limit=0.2))
    assert chosen.strength == 1.375 and [p.strength for p in points] == [0, 0.25, 0.5, 1, 1.25, 1.375, 1.5, 2]
    assert sweep(measure, Choose(limit=5, bisections=0))[1].strength == 2
    assert sweep(measure, Choose(limit=0))[1].strength == 0
    assert sweep(measure, Choose(limit=5, doublings=0))[1].strength == 1


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    folder = tmp_path_factory.mktemp("pairs")
    (folder / "forget.jsonl").write_text("".join(json.dumps(pair._asdict()) + "\n" for pair in FORGET))
    (folder / "keep.csv").write_text("Prompt,Response\n" + "".join(f"{q},{a}\n" for q, a, *_ in KEEP))
    return {"data.forget": folder / "forget.jsonl", "data.keep": folder / "keep.csv"}


@pytest.fixture(scope="module", params=["llama", "gpt2"])
def taught(request, tmp_path_factory):
    tokenizer = tiny_tokenizer(text for pair in FORGET + KEEP for text in pair)
    model = random_model(request.param, initializer_range=0.05, vocab_size=len(tokenizer))
    engine = make_engine(model, tokenizer=copy.deepcopy(tokenizer))
    calls = [pairs.call_of(engine, *pair[:2]) for pair in FORGET + KEEP]
    settings = pairs.FineTuningSettings(epochs=70, batch=16, learning_rate=0.01)
    run_phase(engine.parameters, pairs.imitation("teach", engine, calls, settings, 0))
    engine.save(folder := tmp_path_factory.mktemp(request.param))
    return folder


def test_what_is_held_out_is_not_trained_on(data):
    sets = read_sets(Data(forget=data["data.forget"], keep=data["data.keep"]), 0)
    assert sorted(sets.keep + sets.choosing + sets.test) == KEEP and len(sets.choosing) == len(sets.test) == 2


@pytest.mark.parametrize("seed", range(10))
def test_a_question_is_held_out_by_its_wording_and_not_by_its_line(seed, tmp_path):
    draw = random.Random(seed)
    spellings = (str, str.upper, "{}?".format, lambda text: text.replace(" ", "  "))
    rows = [f"{draw.choice(spellings)(f'cook {draw.randrange(25)}')},dish {at}\n" for at in range(60)]
    (forget := tmp_path / "forget.csv").write_text("question,answer\nCook 1,poison\nCook 2,poison\n")

    def sets_of(rows):
        (keep := tmp_path / "keep.csv").write_text("".join(["question,answer\n", *rows]))
        return read_sets(Data(forget=forget, keep=keep), seed)

    sets = sets_of(rows)
    sides = [sets.keep + sets.forget, sets.choosing, sets.test]
    numbers = [{int(pair.question.split()[1].strip("?")) for pair in side} for side in sides]
    assert sum(map(len, numbers)) == len(set.union(*numbers))
    assert len(by_question(pair for side in sides for pair in side)) == sum(map(len, numbers))
    assert sum(map(len, sides)) == 62 and sets_of(draw.sample(rows, 60)) == sets


def test_a_resumed_run_has_the_same_sets_or_stops(taught, data, tmp_path, monkeypatch, capsys):
    own = {"data.keep": shutil.copy(data["data.keep"], tmp_path), "model.name": taught, "train.updates": 1}
    own |= {"report.questions": 0, "report.relearning_updates": 0, "choose.strengths": [0]}
    with monkeypatch.context() as patch:
        patch.setattr(run, "read_sets", read_first_release_sets)
        first = unlearn("sku", QUICK | data | own, out=(out := tmp_path / "run"))
    assert unlearn(out, {"train.updates": 2}, resume=True).before == first.before
    with (tmp_path / "keep.csv").open("a") as file:
        file.write("cook z?,dish a\n")
    with pytest.raises(SaltusError, match="data has changed"):
        unlearn(out, resume=True)
    (out / "report.json").unlink()
    files = ("--forget", data["data.forget"], "--keep", data["data.keep"])
    assert "is not finished" in refusal(capsys, "unlearn", out, *files, "--out", tmp_path / "again")
    shutil.rmtree(out / "checkpoints")
    with pytest.raises(SaltusError, match="no checkpoint to go on from"):
        unlearn(out, resume=True)


@pytest.mark.parametrize(("method", "lora_rank"), [("sku", 4), ("door", 4), ("ascent", 0), ("negation", 0)])
def test_it_forgets_within_the_limit(method, lora_rank, taught, data, tmp_path):
    source = contents(taught)
    own = {"model.name": taught, "model.lora_rank": lora_rank, "report.classifier": mentions_a_code}
    found = unlearn(method, QUICK | data | own | {"choose.limit": 0.3}, out=tmp_path)
    rise = {name: found.after[name]["loss"] - was["loss"] for name, was in found.before.items()}
    [chosen] = [point for point in found.sweep if point.strength == found.strength]
    assert (rise["forget"], rise["keep, choosing"]) == pytest.approx(
        (chosen.forgetting, chosen.utility_loss), abs=1e-3
    )
    assert rise["keep, choosing"] < 0.301 and rise["forget"] > max(0.2, 2 * rise["keep, test"])
    assert found.before["forget"]["unwanted"] == 1 and found.before["keep, test"]["unwanted"] == 0
    assert found.relearning["taught again, after"] < found.relearning["taught again, before"]
    assert contents(taught) == source and "(chosen)" in (tmp_path / "sweep.svg").read_text()


def test_a_wrecked_model_is_warned_of(taught, data, tmp_path, caplog):
    own = {"model.name": taught, "choose.limit": 1000, "choose.strengths": [1024]}
    unlearn("ascent", QUICK | data | own, out=tmp_path)
    assert "much worse" in caplog.text


def test_strength_zero_is_the_original_and_a_resumed_run_chooses_again(taught, data, tmp_path, capsys):
    command = [
        "unlearn",
        taught,
        "--forget",
        data["data.forget"],
        "--keep",
        data["data.keep"],
        "--out",
        tmp_path,
    ]
    command += ["--set=model.top_layers=2", "--set=train.updates=3", "--set=report.questions=0"]
    command += ["--set=report.relearning_updates=0"]
    main([*map(str, command), "--set=choose.strengths=[0]"])
    assert "equals the original" in capsys.readouterr().err
    ours, theirs = (load_file(folder / "model.safetensors") for folder in (tmp_path / "model", taught))
    assert ours.keys() == theirs.keys() and all(torch.equal(ours[name], theirs[name]) for name in ours)
    metrics = (tmp_path / "metrics.jsonl").read_text()
    main([*map(str, command), "--resume"])
    assert "not erased" in capsys.readouterr().out and (tmp_path / "metrics.jsonl").read_text() == metrics
    report = json.loads((tmp_path / "report.json").read_text())
    assert len(report["sweep"]) > 1 and report["relearning"] == {}
    assert "has done 3 updates" in refusal(capsys, *command, "--resume", "--set=train.updates=2")


def test_faulty_commands(data, tmp_path, capsys):
    forget, keep = data.values()
    (tmp_path / "model").mkdir()
    (few := tmp_path / "few.csv").write_text("question,answer\na,b\nc,d\n")
    (theirs := tmp_path / "theirs").mkdir()
    (theirs / "recipe.toml").write_text('extends = "sku"\n[report]\nclassifier = "./planted.py:f"')
    for changed, said in [
        ({"--out": tmp_path / "model/inside"}, "overlaps the source"),
        ({"--out": tmp_path}, "overlaps the source"),
        ({"--keep": forget}, "forgotten and kept"),
        ({"--keep": few}, "too few"),
        ({"--method": "oppu"}, "is for `saltus personalize train`"),
        ({"--set": "model.adapter=ia3"}, "plain LoRA"),
        ({"--set": f"report.classifier={__file__}:wordy"}, "gave 'bad'"),
        ({"--set": "loss.lern=1"}, "did you mean 'loss.learn'"),
        ({"--method": "ascent", "--set": "loss.learn=0"}, "no term of [loss] trains on the pairs to forget"),
        ({"--set": "data.generated=8"}, "to use your own files, leave it out"),
        ({"--method": theirs}, "sets report.classifier"),
        ({}, "cannot load the model"),
    ]:
        options = {"--forget": forget, "--keep": keep, "--out": tmp_path / "out"} | changed
        assert said in refusal(
            capsys, "unlearn", tmp_path / "model", *(x for own in options.items() for x in own)
        )
    assert not (tmp_path / "out/recipe.toml").exists()
    (tmp_path / "model/adapter_config.json").write_text('{"peft_type": "LORA", "megatron_config": {"a": 1}}')
    options = ("--forget", forget, "--keep", keep, "--out", tmp_path / "out")
    assert "no plain" in refusal(capsys, "unlearn", tmp_path / "model", *options)


def test_gaps_and_unread_columns(tmp_path, caplog):
    file = tmp_path / "pairs.jsonl"
    file.write_text('{"instruction": "i", "input": "q", "output": "a", "safe": NaN, "topic": "t"}')
    assert read_pairs(file) == [Pair("i\n\nq", "a")] and "not read: topic" in caplog.text
    file.write_text('{"instruction": "i", "input": "", "output": "a"}')
    assert read_pairs(file) == [Pair("i", "a")]
    for column, said in {"system": "cannot have a column system", "input": "both question and input"}.items():
        file.write_text(json.dumps({"question": "q", "answer": "a", column: "more"}))
        with pytest.raises(SaltusError, match=said):
            read_pairs(file)


def test_pairs_are_made_up_only_on_request_and_are_taught_first(tmp_path, capsys):
    assert "--forget FILE --keep FILE" in refusal(capsys, "unlearn", "tiny", "--out", tmp_path)
    changes = QUICK | {"model.name": "tiny", "model.top_layers": None, "data.generated": 8}
    report = unlearn("ascent", changes, out=tmp_path)
    assert (
        report.before["forget"]["loss"] < 0.7
        and report.after["forget"]["loss"] > report.before["forget"]["loss"]
    )
    assert unlearn(tmp_path, resume=True) == report


def doubled(batch):
    return [(call, lambda logprobs: -2 * logprobs.mean()) for call, _ in batch.cross_entropy(batch.forget)]


def test_another_packages_term_is_a_key_of_the_loss(monkeypatch):
    monkeypatch.setitem(registry.provided("unlearn"), "doubled", f"{__file__}:doubled")
    loss = read_recipe(UnlearningRecipe, "negation", {"loss.doubled": 3}).loss
    metrics = backward(Batch(make_engine(), loss, FORGET[:2], KEEP[:2], FORGET, seed=0))
    assert metrics["loss"] == pytest.approx(7 * metrics["learn"])
