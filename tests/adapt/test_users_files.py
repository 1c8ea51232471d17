"""Reading users, building their prompts, and LaMP's measures."""

import json
from random import Random

import numpy as np
import pytest
from rouge_score.rouge_scorer import RougeScorer

from saltus import SaltusError
from saltus.adapt.users.evaluation import score
from saltus.adapt.users.metrics import measures
from saltus.adapt.users.reading import read_users
from saltus.adapt.users.recipe import Data
from saltus.adapt.users.records import Item, User
from saltus.adapt.users.tasks import TASKS

CITING = 'For an author ... "Trees", which reference is related? [1]: "Graphs" [2]: "Soup"'
LAMP = {
    "LaMP_1": ({"title": "old", "citation": "gold"}, CITING),
    "LaMP_2N": ({"text": "old", "category": "gold"}, "Which category does ... [a, b] article: new"),
    "LaMP_2M": ({"description": "old", "tag": "gold"}, "Which tag does ... [a, b] description: new"),
    "LaMP_3": ({"text": "old", "score": 4}, "What is the score of the following review ...? review: new"),
    "LaMP_4": ({"text": "old", "title": "gold"}, "Generate a headline for the following article: new"),
    "LaMP_5": ({"abstract": "old", "title": "gold"}, "Generate a title for the following ...: new"),
    "LaMP_7": ({"text": "gold"}, "Paraphrase the following tweet without ... after it: new"),
}


def read(tmp_path, text, name="users.csv", encoding="utf-8", **data):
    (file := tmp_path / name).write_bytes(text.encode(encoding))
    return read_users(file, Data(**data))


@pytest.mark.parametrize("task", LAMP)
def test_lamps_tasks_in_both_layouts(task, tmp_path):
    item, asked = LAMP[task]
    gold, profile = str(item.get("score", "gold")), [{"id": 1, **item}]
    entry = {"user_id": 7, "profile": profile, "query": [{"id": "7", "input": asked, "gold": "2"}]}
    outputs = {"task": task, "golds": [{"id": "7", "output": "2"}]}
    (tmp_path / "dev_outputs.json").write_text(json.dumps(outputs))
    past = Item(input="" if task == "LaMP_7" else "old", output=gold)
    query = Item(input=CITING if task == "LaMP_1" else "new", output="2", id="7")
    expected = ([User(id="7", history=(past,), queries=(query,))], task)
    assert read(tmp_path, json.dumps([entry]), "users.json") == expected
    own = [{"id": "7", "input": asked, "profile": profile}]
    assert read(tmp_path, json.dumps(own), "dev_questions.json") == expected


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_spreadsheets_table(encoding, tmp_path, caplog):
    text = (
        "Exported notes\r\nUser ID;Prompt;Answer;Date;Mood\r\n"
        '007;"two\r\nlines";später;02/03/2024;good\r\n007;;NA;25/02/2024;\r\n7;c;;01/01/2024;\r\n'
        "Ann;d;e;;\r\nann;f;g;1709251200;\r\n"
    )
    with pytest.raises(SaltusError, match=r"would not be read: mood\..*ignore_columns=\[\"mood\"\]"):
        read(tmp_path, text, encoding=encoding)
    bond, ann, other = read(tmp_path, text, encoding=encoding, ignore_columns=["Mood"]).users
    assert [user.id for user in (bond, ann, other)] == ["007", "Ann", "ann"]
    assert [(item.input, item.output, item.date[:10]) for item in bond.history] == [
        ("", "NA", "2024-02-25"),
        ("two\nlines", "später", "2024-03-02"),
    ]
    assert other.history[0].date.startswith("2024-03-01")
    assert all(said in caplog.text for said in ("1 rows", "no date"))


def test_equal_content_stays_on_one_side_whatever_the_order_of_lines(tmp_path):
    lines = [f"ann{' ' * (i % 2)},question {i % 15},{i}" for i in range(20)]
    found = set()
    for seed in range(5):
        Random(seed).shuffle(lines)
        [user] = read(tmp_path, "\n".join(["user,input,output", *lines]), held_out=0.5).users
        history, queries = ({item.input for item in items} for items in (user.history, user.queries))
        assert queries and not history & queries and len(user.history + user.queries) == 20
        found.add(frozenset(queries))
    assert len(found) == 1
    text = "user,input,output,split\nu,A  b,x,\nu,,Y,\nu,c,y,\nu,a b,y,test"
    [user] = read(tmp_path, text).users
    assert [item.input for item in user.history + user.queries] == ["c", "a b"]


def test_dates_sort_as_times(tmp_path):
    dates = [2023, "2024-01-02T01:00+09:00", "2024-01-01T20:00Z", "Feb 3, 2024", 45400, 20240501, 1.72e12]
    rows = [json.dumps({"user": 1.0, "text": str(at), "date": date}) for at, date in enumerate(dates)]
    [user] = read(tmp_path, "\n".join(rows[::-1]), "users.jsonl", held_out=0.3).users
    assert user.id == "1" and [item.output for item in user.history + user.queries] == list("0123456")
    assert len(user.queries) == 2


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ("user,output,date\na,b,01/02/2024", "set data.day_first"),
        ("user,output,date\na,b,Wed 03/04/2024", "set data.day_first"),
        ("user,output,date\na,b,13/02/2024\na,b,02/13/2024", "write them one way"),
        ("user,output,date\na,b,soon", "line 2: 'soon' is not a date"),
        ("user,output,date\na,b,March", "not a date"),
        ("user,output\n,b", "line 2: its user is blank"),
        ("user,input\na,b", "has no 'output', only user, input"),
        ("input,output\na,b", "has no 'user'"),
        ("user,output,split\na,b,maybe", "split is train or test"),
        ("a,b\nc,d", "names the columns"),
        ("user,output\n", "has no rows"),
        ("user,message,output\na,b,c", "would not be read: message"),
        ("user,input,prompt,output\na,b,c,d", "would not be read: prompt"),
    ],
)
def test_a_faulty_table(text, said, tmp_path):
    with pytest.raises(SaltusError, match=said):
        read(tmp_path, text)


@pytest.mark.parametrize(
    ("text", "task", "said"),
    [
        ('{"user": NaN, "output": "a"}', None, "its user is blank"),
        ('{"user": "a", "output": 5.5}', "rating", "from 1 to 5"),
        ('{"id": 1, "profile": [{"text": "a"}]}\n{"id": 2, "profile": 5}', None, "a list of objects"),
    ],
)
def test_faulty_json(text, task, said, tmp_path):
    with pytest.raises(SaltusError, match=said):
        read(tmp_path, text, "users.jsonl", task=task)


def scores(task, replies, golds):
    return [own(np.arange(len(golds))) for own in measures(TASKS[task], replies, golds).values()]


def test_labels_and_ratings():
    # F1 is 2/3 for comedy and 0 for the other fourteen.
    assert scores("LaMP_2M", [" comedy ", "Comedy", "x"], ["comedy", "comedy", "action"]) == pytest.approx(
        [1 / 3, 2 / 3 / 15]
    )
    assert scores("LaMP_3", ["4", "good", "nan"], ["5", "2", "3"]) == pytest.approx([2, (14 / 3) ** 0.5])


def test_rouge_equals_googles():
    draw, words = Random(0), ["The", "cat's", "a", "naïve", "3.5", "x_y", "!", "cat"]
    for _ in range(200):
        reply, gold = (" ".join(draw.choices(words, k=draw.randrange(9))) for _ in range(2))
        theirs = RougeScorer(["rouge1", "rougeL"]).score(gold, reply).values()
        assert scores("LaMP_5", [reply], [gold]) == pytest.approx([own.fmeasure for own in theirs])
    assert scores("text", ["привет мир"], ["привет"]) == pytest.approx([2 / 3, 2 / 3])


def test_the_scoreboard_splits_by_history():
    near, far = Item(input="a b", output="x"), Item(input="c", output="x")
    users = [User(id="short", history=(near,), queries=(near, far)), User(id="long", history=(near,) * 5)]
    users[1] = users[1].model_copy(update={"queries": (near,)})
    board = score("labels", users, {"none": ["y", "y", "y"], "adapter": ["x", "y", "x"]})
    assert board.ways["adapter"].by == {"history to 1": 0.5, "over 1": 1, "unlike history": 0}
    assert board.ways["adapter"].interval == board.ways["adapter"].lead_interval == (0.5, 1)
