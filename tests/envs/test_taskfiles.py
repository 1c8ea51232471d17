import json

import pytest

from saltus import SaltusError
from saltus.envs.taskfiles import read_tasks
from saltus.logs.datafiles import text_field

ROWS = [{"q": f"question {number}"} for number in range(60)]


def read(row):
    return {"question": text_field(row, "question", "q")}


def splits(file, test_file=None):
    return [read_tasks(file, test_file, split, read) for split in ("train", "validation", "test")]


def write(path, rows, end="\n", encoding="utf-8"):
    path.write_bytes((end.join(map(json.dumps, rows)) + end).encode(encoding))
    return path


def test_a_tasks_id_and_split_do_not_depend_on_how_the_file_is_saved(tmp_path):
    plain = splits(write(tmp_path / "a.jsonl", ROWS))
    assert all(plain) and sum(map(len, plain)) == 60
    assert [
        tasks[::-1] for tasks in splits(write(tmp_path / "b.jsonl", ROWS[::-1], "\r\n", "utf-16"))
    ] == plain
    (tmp_path / "c.json").write_text(json.dumps(ROWS, indent=1))
    assert splits(tmp_path / "c.json") == plain


def test_a_stated_split_and_a_test_file_overrule_the_hash(tmp_path):
    file = write(tmp_path / "a.jsonl", [row | {"split": "Dev"} for row in ROWS])
    assert list(map(len, splits(file))) == [0, 60, 0]
    train, validation, test = splits(write(file, ROWS), write(tmp_path / "t.jsonl", [{"id": 7, "q": "new"}]))
    assert len(train + validation) == 60 and [task.id for task in test] == ["7"]


def test_rows_that_a_test_file_displaces_are_counted(tmp_path, caplog):
    file = write(tmp_path / "a.jsonl", [{"q": "a", "split": "train"}, {"q": "b", "split": "test"}])
    assert list(map(len, splits(file))) == [1, 0, 1] and not caplog.text
    assert list(map(len, splits(file, write(tmp_path / "t.jsonl", ROWS)))) == [1, 0, 60]
    assert caplog.text.count("leaving out 1 rows") == 1


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ('{"other": 1}', "line 2 has no 'question', only other"),
        ('{"q": [1]}', "line 2: q should be text"),
        ('{"q": "a", "id": 1}\n{"q": "b", "id": 1}', "line 3 repeats the id '1'"),
        ('{"q": "x", "split": "extra"}', "line 2: split is train"),
        ('{"q": "cut sho', "line 2"),
    ],
)
def test_a_faulty_row_is_refused_by_its_line(tmp_path, line, message):
    (file := tmp_path / "a.jsonl").write_text(f"{json.dumps(ROWS[0])}\n{line}")
    with pytest.raises(SaltusError, match=message):
        splits(file)


def test_an_empty_file_is_named(tmp_path):
    with pytest.raises(SaltusError, match=r"a\.jsonl is empty"):
        splits(write(tmp_path / "a.jsonl", [], ""))


@pytest.mark.parametrize(
    ("title", "encoding"), [("", "utf-16"), ("Week 4,\n,\n", "utf-8"), ("Week 4\n\n", "utf-8-sig")]
)
def test_a_table_of_unknown_form_is_read_as_a_spreadsheet_saves_it(tmp_path, title, encoding):
    (file := tmp_path / "a.csv").write_text(f"{title}city,split\nOslo,train\n", encoding=encoding)
    assert [task.data for task in read_tasks(file, None, "train", dict)] == [
        {"city": "Oslo", "split": "train"}
    ]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("Place,,Weather,\ncity,land,low,high\nOslo,NO,1,9\n", "if the header has two rows"),
        (
            "city,people\nOslo,7\nBergen,3\nTotal,10\n",
            "line 4: this last row looks like a spreadsheet's totals",
        ),
    ],
)
def test_a_spreadsheets_other_rows_are_not_taken_as_tasks(tmp_path, text, cause):
    (file := tmp_path / "a.csv").write_text(text)
    with pytest.raises(SaltusError, match=cause):
        read_tasks(file, None, "train", dict)
