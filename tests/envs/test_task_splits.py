"""In every environment that reads tasks, one question is on one side."""

import csv
import json
import random
from functools import partial

import pytest

from saltus import SaltusError
from saltus.envs.code import Code
from saltus.envs.contract import split_of
from saltus.envs.documents import Documents
from saltus.envs.math import Math
from saltus.envs.search import Search
from saltus.envs.support import Support
from saltus.envs.taskfiles import read_tasks

SPLITS = ("train", "validation", "test")
ROWS = {
    "math": lambda text, n: {"question": text, "answer": f"Way {n}.\n#### 1"},
    "code": lambda text, n: {"prompt": text, "tests": f"assert f({n})"},
    "search": lambda text, n: {"question": text, "answer": str(n), "paragraphs": [{"text": str(n)}]},
    "support": lambda text, n: {"script": [text], "expect": {}, "say": [str(n)]},
    "documents": lambda text, n: {
        **{"question": text, "answer": str(n), "evidence_pages": [1]},
        "document": ("a", "a.txt", "copy.txt")[n % 3],
    },
    "unknown form": lambda text, n: {"id": f"{text}{n}", "word": text, "answer": n},
}


def write(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def lister(name, folder, file, test_file):
    if name == "unknown form":
        return partial(read_tasks, file, test_file, read=dict)
    if name == "documents":
        (corpus := folder / "corpus").mkdir(exist_ok=True)
        for document in ("a.txt", "copy.txt"):
            (corpus / document).write_text("A page.")
        return Documents(file, test_file, corpus, cache=folder / "cache").tasks
    if name == "support":
        return Support(file, file, [], test_file=test_file).tasks
    return {"math": Math, "code": Code, "search": Search}[name](file, test_file).tasks


def sides(tasks):
    """The numbers of the questions in each split."""
    return [{int(json.dumps(task.data).split("#")[1]) for task in tasks(split)} for split in SPLITS]


@pytest.mark.integration
@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("name", ROWS)
def test_a_question_is_in_one_split_whatever_its_row_says_besides(name, seed, tmp_path):
    rng = random.Random(seed)

    def rows(numbers, stated=(None,)):
        forms = ("Café #{}# now?", "CAFÉ  #{}# now? ", "cafe\u0301 #{}#\nnow?")
        variants = [
            ROWS[name](rng.choice(forms).format(number), rng.randrange(10**9)) | {"split": rng.choice(stated)}
            for number in numbers
            for _ in range(rng.randint(1, 4))
        ]
        return rng.sample(variants, len(variants))

    def split(rows, tests=None):
        test_file = write(tmp_path / "test.jsonl", tests) if tests else None
        file = write(tmp_path / f"{rng.random()}.jsonl", rows)
        train, validation, test = parts = sides(lister(name, tmp_path, file, test_file))
        assert len(train | validation | test) == sum(map(len, parts))
        return parts

    first = split(rows(range(60)))
    assert all(first) and set().union(*first) == set(range(60))
    assert [part & set(range(60)) for part in split(rows(range(70)))] == first
    assert set().union(*split(rows(range(60), (None, *SPLITS)))) == set(range(60))
    assert split(rows(range(60), (None, "train")), rows(range(50, 70)))[2] == set(range(50, 70))


def test_rows_that_would_leak_are_counted_and_repeats_count_once(tmp_path, caplog):
    rows = [{"question": "a", "answer": n, "split": split} for n, split in enumerate(SPLITS)]
    other = {"question": "b", "answer": 1, "split": "train"}
    env = Math(write(tmp_path / "a.jsonl", [*rows, other, other]))
    assert [[task.data["question"] for task in env.tasks(split)] for split in SPLITS] == [["b"], [], ["a"]]
    assert "leaving out 2 rows" in caplog.text and "1 rows" in caplog.text


def test_a_split_by_row_is_that_of_the_data_less_its_leaks(tmp_path):
    rows = [{"question": f"#{n % 40}#", "answer": str(n)} for n in range(60)]
    env = Math(write(tmp_path / "a.jsonl", rows), split_by="row")
    hashed = [
        split_of(json.dumps(row | {"solution": f"#### {row['answer']}"}, sort_keys=True)) for row in rows
    ]
    train, validation, test = sides(env.tasks)
    assert test == {n % 40 for n, split in enumerate(hashed) if split == "test"} != set()
    assert not train & (validation | test)


def test_rows_whose_short_hashes_are_equal_are_both_kept(tmp_path, monkeypatch):
    monkeypatch.setattr("saltus.envs.taskfiles.derive", lambda content: 7)
    file = write(tmp_path / "a.jsonl", [{"question": n, "answer": 1, "split": "train"} for n in "abc"])
    assert len({task.id for task in Math(file).tasks("train")}) == 3


@pytest.mark.parametrize(
    ("name", "row", "expected"),
    [
        ("math", {"Question": "1, 2?", "Answer": "3"}, {"question": "1, 2?", "answer": "3"}),
        ("math", {"problem": "?", "solution": "So\n$\\boxed{x}$."}, {"answer": "x"}),
        ("code", {"text": "?", "test_list": "['assert f()', 'assert g()']"}, {"names": ["f", "g"]}),
        ("unknown form", {"word": "a", "size": "b"}, {"word": "a", "size": "b"}),
    ],
)
def test_tasks_in_a_csv_file(name, row, expected, tmp_path):
    with (file := tmp_path / "tasks.csv").open("w", newline="") as lines:
        csv.writer(lines).writerows([["id", *row, "split"], ["", *row.values(), "train"]])
    [task] = lister(name, tmp_path, file, None)("train")
    assert task.id and task.data.items() >= expected.items()


@pytest.mark.parametrize(("answer", "why"), [("2,5", "ambiguous"), ("#N/A", "missing value")])
def test_a_spreadsheets_answer_is_not_guessed(answer, why, tmp_path):
    (file := tmp_path / "tasks.csv").write_text(f"question;answer\nHalf of 5?;{answer}\n")
    with pytest.raises(SaltusError, match=f"line 2.*{why}"):
        Math(file).tasks("train")
