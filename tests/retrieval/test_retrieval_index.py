"""The inverted index, fusion, the measures, and the files that other tools read and write."""

import io
import json
import random
import runpy
import shutil
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import pytrec_eval
from scipy import sparse

from saltus import SaltusError
from saltus.retrieval import beir, inverted, metrics
from saltus.retrieval.index import Fused, Hit
from saltus.retrieval.inverted import InvertedIndex, write_index


@pytest.fixture(autouse=True)
def _several_blocks(monkeypatch):
    monkeypatch.setattr(inverted, "BLOCK", 64)


def built(path, weights):
    table = sparse.csr_array(np.array(weights, np.float32))
    write_index(path, list(map(str, range(len(weights)))), lambda run: table[run], "mine", "texts")
    return InvertedIndex(path, "mine")


def as_npy(values):
    np.save(file := io.BytesIO(), np.array(values))
    return file.getvalue()


def vector(weights):
    return sparse.csr_array(np.array([weights], np.float32))


@pytest.mark.parametrize("values", [[0, 0, 0, 0.004, 0.5, 1.234], [0] * 30 + [1], [0, 80, 88]])
def test_the_best_equal_brute_force(values, tmp_path, monkeypatch):
    """With weights that round to 0, with many ties, and with scores past 32 bits."""
    monkeypatch.setattr(inverted, "MAPPED_BYTES", 0)
    draw = np.random.default_rng(0)
    index = built(tmp_path / "index", documents := draw.choice(values, (300, 90)))
    assert isinstance(index.documents.base, np.memmap) and index.weights.dtype == np.uint16
    for query in draw.choice(values, (10, 90)):
        scores = np.rint(documents * 100) @ np.rint(query * 100)
        best = [Hit(str(at), scores[at] / 1e4) for at in np.argsort(-scores, kind="stable") if scores[at]]
        assert all(index.top(vector(query), k) == best[:k] for k in (1, 5, 18, 1000))


def test_a_small_index_holds_no_file_open(tmp_path):
    arrays = [own for own in vars(built(tmp_path / "index", [[1, 2]])).values() if hasattr(own, "base")]
    assert len(arrays) == 4 and not any(isinstance(own.base, np.memmap) for own in arrays)


def test_rarity_and_nothing(tmp_path):
    index = built(tmp_path / "index", [[2, 0, 0], [2, 0, 0], [0, 1, 0]])
    assert index.top(vector([1, 1, 0]), 1) == [Hit("0", 2)]
    assert index.top(vector([1, 1, 0]), 2, idf=True) == [Hit("2", 0.98), Hit("0", 0.94)]
    assert index.top(vector([0, 0, 0]), 3) == index.top(vector([0, 0, 1]), 3) == []
    assert built(tmp_path / "index", [[0, 0]]).top(vector([1, 1]), 3) == []


def test_building_goes_on_after_a_stop_and_overwrites_only_an_index(tmp_path):
    asked, ids = [], list(map(str, range(150)))

    def vectors(run):
        asked.append(run.start)
        if len(asked) == 2:
            raise KeyboardInterrupt
        return sparse.csr_array(np.ones((len(ids[run]), 2)))

    with pytest.raises(KeyboardInterrupt):
        write_index(tmp_path / "index", ids, vectors, "mine", "texts")
    write_index(tmp_path / "index", ids, vectors, "mine", "texts")
    assert asked == [0, 64, 64, 128] and [path.name for path in tmp_path.iterdir()] == ["index"]
    assert InvertedIndex(tmp_path / "index", "mine").manifest.postings == 300
    with pytest.raises(SaltusError, match="something other than an index"):
        write_index(tmp_path, ids, vectors, "mine", "texts")


def test_a_disk_too_full_for_the_arrays_keeps_the_old_index_and_the_work(tmp_path, monkeypatch):
    built(tmp_path / "index", [[1]])
    with monkeypatch.context() as patch, pytest.raises(SaltusError, match="free that much"):
        patch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=10))
        built(tmp_path / "index", [[2, 2]])
    assert InvertedIndex(tmp_path / "index", "mine").manifest.postings == 1
    write_index(tmp_path / "index", ["0"], None, "mine", "texts")
    assert InvertedIndex(tmp_path / "index", "mine").manifest.postings == 2


def test_building_deletes_no_file_of_the_users(tmp_path, monkeypatch):
    built(tmp_path / "index", [[1]])
    (tmp_path / "site").mkdir()
    for file in (tmp_path / "index/run.trec", tmp_path / "site/index.json"):
        file.write_text("mine")
        with pytest.raises(SaltusError, match=f"other than an index .{file.name}"):
            built(file.parent, [[2]])
        assert file.read_text() == "mine"
    (tmp_path / "empty").mkdir()
    monkeypatch.chdir(tmp_path / "empty")
    with pytest.raises(SaltusError, match="current folder"):
        built(Path(), [[2]])


@pytest.mark.parametrize(
    ("name", "change", "said"),
    [
        ("index.json", lambda old: old.replace(b"mine", b"yours"), "another encoder"),
        ("index.json", lambda old: b'{"format": 2}', "newer Saltus"),
        ("index.json", lambda old: old[:9], "damaged"),
        ("ids.json", lambda old: b"[]", "do not belong together"),
        ("ids.json", lambda old: b"5", "do not belong together"),
        ("documents.npy", lambda old: as_npy([0, 2**32]), "another kind of array"),
        ("offsets.npy", lambda old: as_npy([0, 3, 2]), "do not belong together"),
        ("terms.npy", lambda old: as_npy([{}, {}]), "allow_pickle"),
        ("weights.npy", lambda old: old[:-1], "damaged"),
        ("terms.npy", lambda old: b"", "damaged"),
        ("documents.npy", lambda old: old[:-1] + b"\xff", "a document that it does not have"),
    ],
)
def test_a_faulty_index_is_refused(name, change, said, tmp_path):
    built(tmp_path / "index", [[1, 2]])
    (file := tmp_path / "index" / name).write_bytes(change(file.read_bytes()))
    with pytest.raises(SaltusError, match=said):
        InvertedIndex(tmp_path / "index", "mine").top(vector([1, 1]), 1)


def test_fusion(monkeypatch):
    def index(**scores):
        return SimpleNamespace(search=lambda query, k: list(map(Hit._make, scores.items()))[:k])

    monkeypatch.setattr("saltus.retrieval.index.FUSED_DEPTH", 2)
    fused = Fused(index(a=4, b=3), index(c=900, b=850, d=800), 0.25)
    assert fused.search("", 2) == [Hit("c", 0.75), Hit("b", 0.25 * 3 / 4 + 0.75 / 2)]
    assert Fused(index(), index(a=1, b=1, c=1), 0.5).search("", 1) == [Hit("a", 0.5)]


def test_the_measures_equal_trec_evals(tmp_path):
    draw, names = random.Random(0), [f"d{number}" for number in range(130)]
    judgements = {
        f"q{at}": {name: draw.randint(-1, 3) for name in draw.sample(names, 1 + at % 20)} for at in range(60)
    }
    run = {
        query: [Hit(name, draw.randint(0, 40) / 4) for name in draw.sample(names, draw.choice([3, 120]))]
        for query in list(judgements)[1:]
    }
    (file := tmp_path / "run.trec").write_text(beir.run_text(run))
    wanted = {"ndcg_cut.10", "recip_rank", "recall.10,100"}
    theirs = pytrec_eval.RelevanceEvaluator(judgements, wanted).evaluate(
        pytrec_eval.parse_run(file.read_text().splitlines())
    )
    ours = beir.read_run(file, judgements)
    for query, own in theirs.items():
        reciprocal = own["recip_rank"] * (own["recip_rank"] >= 0.1)
        expected = [own["ndcg_cut_10"], reciprocal, own["recall_10"], own["recall_100"]]
        assert list(metrics.measure(ours[query], judgements[query]).values()) == pytest.approx(expected)
    total = sum(own["ndcg_cut_10"] for own in theirs.values())
    assert len(theirs) == 59 and metrics.means(ours, judgements)["nDCG@10"] == pytest.approx(total / 60)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("header", ["", "query-id\tcorpus-id\tscore\r\n"])
def test_judgements_as_people_save_them(header, encoding, tmp_path):
    (file := tmp_path / "test.tsv").write_bytes(f'{header}007\t"a b"\t2.0\r\n\r\n007\té\t0'.encode(encoding))
    assert beir.read_judgements(file) == {"007": {"a b": 2, "é": 0}}


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ("q0\tfox#1", "line 1 should be"),
        ("q0\tfox#1\t0.5", "whole score"),
        ("q0\tfox#1\t1\nq0\tfox#1\t2", "line 2 gives 'fox#1' a second score"),
        ("q999\tfox#1\t1", "'q999', which is not among the queries"),
        ("q0\tfox\t1", "no document of the corpus"),
        ("", "no judgements"),
    ],
)
def test_faulty_judgements(text, said, beir_folder, tmp_path):
    (shutil.copytree(beir_folder, tmp_path / "data") / "qrels/test.tsv").write_text(text)
    with pytest.raises(SaltusError, match=said):
        beir.read_collection(tmp_path / "data", "test")


def test_faulty_runs(tmp_path):
    for text, said in {
        "q Q0 d 1 nan x": "not a line",
        "q d 1": "not a line",
        "q Q0 d 1 2 x\n" * 2: "repeats",
    }.items():
        (tmp_path / "run").write_text(text)
        with pytest.raises(SaltusError, match=said):
            beir.read_run(tmp_path / "run", {"q": ""})
    with pytest.raises(SaltusError, match="without spaces"):
        beir.run_text({"q": [Hit("a b", 1.0)]})


def test_the_benchmark(monkeypatch, capsys):
    monkeypatch.setattr("sys.argv", ["", "--passages", "200", "--queries", "12", "--json"])
    runpy.run_path(str(Path(__file__).parents[2] / "benchmarks/large_index.py"), run_name="__main__")
    result = json.loads(capsys.readouterr().out)
    assert result["equals brute force"] and 100 < result["terms of a passage"] < 140
