"""What a retriever is tested on is not what it was trained on."""

import json
import random
import shutil

import pytest
from retrieval_cases import QUICK, save_rows
from support.runs import refusal

from saltus import SaltusError
from saltus.adapt import fitting, train_retriever
from saltus.adapt.retriever import training
from saltus.cli import main
from saltus.retrieval import beir
from saltus.retrieval.settings import count_trained_on

SHORT = QUICK | {"adaptation.updates": 0, "train.updates": 1}
SPELLINGS = (str, str.upper, "  {} ".format, "{}?".format, lambda text: text.replace(" ", "\u00a0"))


def collection(folder, splits):
    save_rows(folder / "corpus.jsonl", {"a": "the old mill", "b": "a red barn"})
    named = {split: {f"{split}{at}": text for at, text in enumerate(own)} for split, own in splits.items()}
    save_rows(folder / "queries.jsonl", {name: text for own in named.values() for name, text in own.items()})
    (folder / "qrels").mkdir(exist_ok=True)
    for split, own in named.items():
        (folder / f"qrels/{split}.tsv").write_text("".join(f"{name}\ta\t1\n" for name in own))
    return folder


def printed(capsys, *arguments):
    main(["retriever", "eval", *map(str, arguments), "--json"])
    return json.loads(capsys.readouterr().out)


@pytest.mark.parametrize("seed", range(10))
def test_equal_queries_stay_on_the_held_out_side(seed, tmp_path):
    draw = random.Random(seed)
    asked = {split: draw.choices(range(30), k=12) for split in ("train", "dev", "test")}
    texts = {split: [draw.choice(SPELLINGS)(f"mill {n}") for n in own] for split, own in asked.items()}
    queries = beir.read_collection(collection(tmp_path, texts), "train").queries
    repeated = {f"train{at}" for at, n in enumerate(asked["train"]) if n in asked["dev"] + asked["test"]}
    assert beir.held_out(tmp_path, "train", queries) == repeated


def test_training_leaves_them_out_and_a_score_says_what_was_trained_on(tmp_path, capsys, monkeypatch):
    data = collection(tmp_path / "data", {"train": ["old mill", "the mill"], "test": ["Old mill?"]})
    seen, contrast = [], training.contrast
    monkeypatch.setattr(
        training, "contrast", lambda *given: seen.append(given[1].queries) or contrast(*given)
    )
    train_retriever("csplade", SHORT | {"data.folder": data}, out=(run := tmp_path / "run"))
    assert seen == [{"train1": "the mill"}] and "trained_on" not in printed(capsys, run, data)
    assert printed(capsys, run, data, "--split", "train")["trained_on"] == 1
    collection(data, {"train": ["old mill", "the mill"], "test": ["a barn"]})
    with pytest.raises(SaltusError, match="data has changed"):
        train_retriever(run, {"train.updates": 2}, resume=True)


def test_a_run_of_the_first_release_goes_on_without_them(tmp_path):
    data = collection(tmp_path / "data", {"train": ["old mill", "the mill"], "test": ["Old mill?"]})
    train_retriever("csplade", SHORT | {"data.folder": data}, out=(run := tmp_path / "run"))
    state = json.loads((file := run / "checkpoints/update-000001/state.json").read_text())
    state["sources"]["train"]["data"] = state["sources"]["train"]["data"][:80]
    file.write_text(json.dumps(state))
    train_retriever(run, {"train.updates": 2}, resume=True)
    assert count_trained_on(run, ["old mill"]) == 1


def test_an_unfinished_run_is_not_scored_and_one_without_checkpoints_is_kept(tmp_path, capsys, monkeypatch):
    data = collection(tmp_path / "data", {"train": ["the mill"], "test": ["old mill"]})
    train_retriever("csplade", SHORT | {"data.folder": data}, out=(run := tmp_path / "run"))
    monkeypatch.setattr(fitting.Display, "advance", lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        train_retriever(run, {"train.updates": 3}, resume=True)
    assert "is not finished" in refusal(capsys, "retriever", "eval", run, data)
    shutil.rmtree(run / "checkpoints")
    assert "no checkpoint to go on from" in refusal(capsys, "retriever", "train", run, "--resume")


def test_a_query_does_not_find_itself(tmp_path, capsys):
    data = collection(tmp_path, {"test": ["old mill"]})
    save_rows(data / "corpus.jsonl", {"a": "the big old grey mill", "test0": "old mill"})
    assert printed(capsys, "bm25", data)["MRR@10"] == 1
    save_rows(data / "corpus.jsonl", {"a": "the big old grey mill", "test0": "mill old"})
    assert printed(capsys, "bm25", data)["MRR@10"] == 0.5
