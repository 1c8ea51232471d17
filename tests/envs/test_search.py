import json
import runpy
from pathlib import Path

import pytest

from saltus import SaltusError
from saltus.envs.answers import score_answer
from saltus.envs.search import Search
from saltus.retrieval.lexical import BM25

CORPUS = [
    {"_id": 1, "title": "Mill", "text": "Ada built the mill."},
    {"id": "2", "contents": "Ada was born in Port Vell, by the sea."},
    {"id": "3", "text": "Pier 7 is long."},
]
ROW = {"question": "Where was the mill's builder born?", "answer": "Port Vell", "split": "train"}


def saved(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def started(folder, row, documents=CORPUS, **settings):
    corpus = None if documents is None else saved(folder / "corpus.jsonl", documents)
    env = Search(saved(folder / "questions.jsonl", [ROW | row]), corpus=corpus, **settings)
    assert env.reset(env.tasks("train")[0], 0).content == ROW["question"]
    return env


@pytest.mark.parametrize(
    ("answer", "references", "exact", "f1"),
    [
        ("the  Port, VELL.", ["Vell", "Port Vell"], 1, 1),
        ("old port", ["Port Vell Bay", "x"], 0, 0.4),
        ("port port", ["port"], 0, 2 / 3),
        ("a.", ["A"], 1, 1),
        ("Zoë's", ["Zoe\u0308\u2019s"], 1, 1),
        ("the", ["A"], 0, 0),
        ("", ["The", "!!!", ""], 0, 0),
    ],
)
def test_answers(answer, references, exact, f1):
    assert score_answer(answer, references) == {"exact_match": exact, "f1": pytest.approx(f1)}


def test_the_index():
    index = BM25({"z": "red fox", "b": "red hen", "c": "Pier 7", "d": "", "e": "cafe\u0301"})
    queries = ("red", "Red hen!", "7", "CAFÉ", "the", "", "wolf")
    assert ["".join(hit.id for hit in index.search(q, 9)) for q in queries] == [
        "zb",
        "bz",
        "c",
        "e",
        "",
        "",
        "",
    ]
    assert index.search("red hen", 1)[0].score > index.search("red", 1)[0].score > 0
    assert len(index.search("red", 1)) == 1 and BM25({"a": "the"}).search("fox", 1) == []


def test_an_episode(tmp_path):
    row = {"answer_aliases": ["Vell"], "evidence": [1, "2"]}
    env = started(tmp_path, row, results=1, passage_chars=25, max_steps=9)
    outcomes = list(map(env.step, ["Search: mill", "search wolf", "search", "hello", "search Ada born"]))
    assert [(outcome.observation.content, outcome.valid) for outcome in outcomes] == [
        ("Mill: Ada built the mill.", True),
        ("Nothing found.", True),
        *[("Cannot do that.", False)] * 2,
        ("Ada was born in Port Vell [cut]", True),
    ]
    assert outcomes[0].observation.state == outcomes[3].observation.state != outcomes[4].observation.state
    last = env.step("answer vell\nThat is all.")
    assert (last.reward, last.success, last.terminated) == (1, True, True)
    assert last.signals == {"exact_match": 1, "f1": 1, "evidence_recall": 1}
    assert env.details() == {"answer": "Port Vell"}


@pytest.mark.parametrize(("reward", "expected"), [("exact_match", 0), ("f1", 2 / 3)])
def test_a_partial_answer(tmp_path, reward, expected):
    last = started(tmp_path, {"answer": None, "golden_answers": ["Port Vell"]}, reward=reward).step(
        "answer Port"
    )
    assert (last.reward, last.success, set(last.signals)) == (expected, False, {"exact_match", "f1"})


def test_own_paragraphs_the_expert_and_the_step_limit(tmp_path):
    texts = {"Ada built the mill.": True, "Pier 7.": False, "Ada came from Port Vell.": True}
    row = {"paragraphs": [{"paragraph_text": text, "is_supporting": used} for text, used in texts.items()]}
    last = started(tmp_path, row, None, max_steps=1).step("search mill")
    assert last.truncated and last.signals == {"exact_match": 0, "f1": 0, "evidence_recall": 0.5}
    for steps, recall in (1, 0), (2, 0.5), (3, 1):
        env = started(tmp_path, row, None, max_steps=steps)
        last = [env.step(env.expert()) for _ in range(steps)][-1]
        assert last.success and last.signals["evidence_recall"] == recall


@pytest.mark.parametrize(
    ("row", "documents", "message"),
    [
        ({"answer": None}, CORPUS, "has no 'answer', only question, split"),
        ({"answer": " "}, CORPUS, "blank"),
        ({"answer": {"text": "x"}}, CORPUS, "answer should be text"),
        ({"answerable": False}, CORPUS, "unanswerable"),
        ({"evidence": ["9"]}, CORPUS, "'9' is not the id of a document"),
        ({}, None, "either its own paragraphs or env.corpus"),
        ({"paragraphs": [{"text": "x"}]}, CORPUS, "not both"),
        ({"paragraphs": ["x"]}, None, "list of objects"),
        ({}, CORPUS * 2, "repeats the id '1'"),
        ({}, [{"id": "1"}], "has no 'text'"),
        ({}, [], "corpus.jsonl"),
    ],
)
def test_faulty_files_are_refused(tmp_path, row, documents, message):
    with pytest.raises(SaltusError, match=message):
        started(tmp_path, row, documents)


def test_the_benchmark(tmp_path, monkeypatch, capsys):
    file = saved(tmp_path / "train.jsonl", [ROW | {"evidence": ["1", "2"]}])
    corpus = saved(tmp_path / "corpus.jsonl", CORPUS)
    monkeypatch.setattr("sys.argv", ["", str(file), "--corpus", str(corpus), "--json"])
    runpy.run_path(str(Path(__file__).parents[2] / "benchmarks/search_answers.py"), run_name="__main__")
    result = json.loads(capsys.readouterr().out.splitlines()[-1])
    assert [result[key] for key in ("reference f1", "empty f1", "evidence recall at 1")] == [1, 0, 0.5]
