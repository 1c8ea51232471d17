"""A trained retriever, from the command line and in an environment."""

import json
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
from retrieval_cases import save_rows
from safetensors.torch import load_file
from support.runs import refusal

from saltus import SaltusError
from saltus.cli import main
from saltus.envs.documents import Documents
from saltus.envs.search import Search
from saltus.retrieval import beir, learned
from saltus.retrieval.choosing import index_of
from saltus.retrieval.saved import load_retriever


@pytest.fixture
def saltus(capsys):
    def run(*arguments):
        capsys.readouterr()
        main(["retriever", *map(str, arguments)])
        return capsys.readouterr().out

    return run


def test_index_search_and_eval(saltus, retriever_run, beir_folder, tmp_path, capsys):
    index, file = tmp_path / "index", tmp_path / "run.trec"
    assert "8 documents" in saltus("index", retriever_run, beir_folder, "--out", index)
    assert saltus("search", retriever_run, index, "the old owlet", "--k", 1).split()[:4] == [
        "query",
        "Q0",
        "owl#1",
        "1",
    ]
    assert saltus("search", retriever_run, index, "") == ""
    results = []
    for searching, judging in [((), ()), (("--fuse", beir_folder), ("--fuse", "--index", index))]:
        saltus(
            "search",
            retriever_run,
            index,
            "--queries",
            beir_folder / "queries.jsonl",
            "--out",
            file,
            *searching,
        )
        results.append(json.loads(saltus("eval", retriever_run, beir_folder, "--json", *judging)))
        assert json.loads(saltus("eval", file, beir_folder, "--json")) == results[-1]
    lexical = json.loads(saltus("eval", "bm25", beir_folder, "--json", "--out", file))
    assert lexical["nDCG@10"] < results[1]["nDCG@10"] < results[0]["nDCG@10"] and lexical["queries"] == 24
    assert f"nDCG@10     {round(lexical['nDCG@10'], 4)}" in saltus("eval", file, beir_folder)
    other = save_rows(tmp_path / "other.jsonl", {"1": "the fox"})
    for arguments, said in [
        (("search", retriever_run, index, "kit", "--set", "encoder.variant=plain"), "another encoder"),
        (("search", retriever_run, index, "kit", "--fuse", other), "another corpus"),
        (("search", retriever_run, index, "kit", "--set", "encoder.bit=8"), "'encoder.bits'"),
        (("search", retriever_run, index, "kit", "--k", 0), "greater than 0"),
        (("search", retriever_run, index), "--queries FILE"),
        (("search", retriever_run, tmp_path, "kit"), "no index"),
        (("index", tmp_path, other, "--out", index), "has no retriever.json"),
        (("eval", "bm25", beir_folder, "--fuse"), "for a trained retriever"),
        (("eval", "bm25", beir_folder, "--split", "valid"), "choose from dev, test, train"),
        (("eval", file, beir_folder, "--split", "dev"), "none of the queries"),
    ]:
        assert said in refusal(capsys, "retriever", *arguments)


@pytest.mark.parametrize(
    ("name", "text", "said"),
    [
        ("retriever.json", '{"format": 2}', "newer Saltus"),
        ("retriever.json", '{"format": 1, "encoder": {}, "frozen_layers": 9}', "more layers"),
        ("model.safetensors", "", "cannot load"),
        ("config.json", "[1]", "damaged"),
        ("config.json", '{"model_type": "llama", "transformers_weights": "adapter_model.bin"}', "pickle"),
    ],
)
def test_a_faulty_retriever(name, text, said, retriever_run, tmp_path):
    (shutil.copytree(retriever_run / "retriever", tmp_path / "copy") / name).write_text(text)
    with pytest.raises(SaltusError, match=said):
        index_of({"1": "the fox"}, tmp_path / "copy")


def test_weights_may_be_in_shards_that_are_no_pickles(retriever_run, tmp_path):
    folder = shutil.copytree(retriever_run / "retriever", tmp_path / "copy")
    shard = (folder / "model.safetensors").rename(folder / "one.safetensors")

    def load(name):
        index = {"metadata": {}, "weight_map": dict.fromkeys(load_file(shard), name)}
        (folder / "model.safetensors.index.json").write_text(json.dumps(index))
        return load_retriever(folder)

    assert load(shard.name).identity == load_retriever(retriever_run).identity
    with pytest.raises(SaltusError, match="pickle"):
        load("one.txt")


def test_the_share_of_bm25(saltus, retriever_run, beir_folder, tmp_path):
    saltus("index", retriever_run, beir_folder, "--out", index := tmp_path / "index")
    fused = ("--fuse", beir_folder, "--set", "encoder.bm25_share=0.25")
    assert saltus("search", retriever_run, index, "owlet", *fused).split()[4] == "0.75"  # BM25 finds nothing.


def test_threads_share_one_encoder_and_one_index(retriever_run, beir_folder, tmp_path, monkeypatch):
    own, texts, calls = shutil.copytree(retriever_run, tmp_path / "run"), beir.read_corpus(beir_folder), []
    for name in ("load_retriever", "build"):
        real = getattr(learned, name)
        monkeypatch.setattr(
            learned, name, lambda *given, real=real: calls.append(real.__name__) or real(*given)
        )
    queries = ["the old kit", "the old cub", "far pup", "ran tadpole"]
    with ThreadPoolExecutor(4) as pool:
        found = list(pool.map(lambda query: index_of(texts, own).search(query, 3), queries))
    assert calls == ["load_retriever", "build"]
    assert found == [index_of(texts, retriever_run).search(query, 3) for query in queries]
    assert [hit.id for hit in index_of({"new": "the old fox"}, own).search("the old kit", 3)] == ["new"]
    assert len(list((tmp_path / "cache/saltus/indexes").glob("[!.]*"))) == 2
    assert index_of({}, own).search("kit", 1) == []


@pytest.mark.parametrize("own_paragraphs", [False, True])
def test_the_search_environment(own_paragraphs, retriever_run, beir_folder, tmp_path):
    row = {"question": "Who?", "answer": "owl", "split": "train"}
    if own_paragraphs:
        row["paragraphs"] = [{"text": text} for text in beir.read_corpus(beir_folder).values()]
    (file := tmp_path / "questions.jsonl").write_text(json.dumps(row))

    def seen(query, **settings):
        env = Search(
            file, corpus=None if own_paragraphs else beir_folder / "corpus.jsonl", results=1, **settings
        )
        env.reset(env.tasks("train")[0], 0)
        return env.step(f"search {query}").observation.content.split()

    assert "owl" not in seen("the owlet") and "owl" in seen("the owlet", retriever=retriever_run)
    assert "toad" in seen("toad", retriever=retriever_run, fuse=True)
    with pytest.raises(SaltusError, match="name one"):
        seen("toad", fuse=True)


def test_the_documents_environment(retriever_run, beir_folder, tmp_path):
    (file := tmp_path / "animals.txt").write_text("\f".join(beir.read_corpus(beir_folder).values()))

    def seen(query, **settings):
        env = Documents(document=file, question="Who?", results=1, cache=tmp_path / "cache", **settings)
        env.reset(env.request(), 0)
        return env.step(f"search {query}").observation.content.split()

    assert "owl" not in seen("the owlet") and "owl" in seen("the owlet", retriever=retriever_run)
    assert "toad" in seen("toad", retriever=retriever_run, fuse=True)


def test_bm25_and_the_help_need_no_torch(beir_folder):
    code = (
        "import sys, saltus.cli, saltus.envs.search as search; search.index_of({'a': 'b'}); "
        "saltus.cli.main(['retriever', '--help']); "
        "saltus.cli.main(['retriever', 'eval', 'bm25', sys.argv[1]]); "
        "assert 'torch' not in sys.modules"
    )
    assert b"nDCG@10" in subprocess.check_output([sys.executable, "-c", code, beir_folder])
