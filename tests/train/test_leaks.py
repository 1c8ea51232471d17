"""Stored episodes are checked against held-out tasks by content, and a held-out question counts once."""

import json
from functools import partial
from types import SimpleNamespace

import pytest

from saltus import Episode, SaltusError, Step, Task
from saltus.envs.math import Math
from saltus.envs.mix import Mix
from saltus.train.data import as_first_split
from saltus.train.tasks import load_tasks


class Asked:
    def tasks(self, split):
        said = {
            "train": ["Tom has 3. What is left?"],
            "validation": [],
            "test": ["What is left?", "Is 2+2 4?"],
        }
        return [Task(f"{split}{i}", {"question": text}) for i, text in enumerate(said[split])]

    def reset(self, task, seed):
        return f"Question: {task.data['question']}"


class Live(Asked):
    side_effects = True

    def reset(self, task, seed):
        pytest.fail("a check must not touch the outside world")


class Rooms:
    def tasks(self, split):
        return [Task(f"{split}0", {"room": len(split)})]

    def reset(self, task, seed):
        return f"You are in room {task.data['room']}."


class Secret(Rooms):
    def reset(self, task, seed):
        return "Guess the room."


class Shuffled(Rooms):
    def reset(self, task, seed):
        return f"Room {task.data['room']}, door {seed}."


class Seeded:
    def reset(self, task, seed):
        return "A lake."


MIX = Mix({"a": Asked, "r": Rooms}, {"a": 1, "r": 1})


@pytest.mark.parametrize(
    ("env", "name", "opening", "leaked"),
    [
        (Asked, "other", "is  2 + 2 4", "test1"),
        (Asked, "train0", "Be brief.\nQ: Is 2+2 4? Think first.", "test1"),
        (Asked, "other", "Example: Tom has 3. What is left?\nNow: Is 2+2 4?", "test1"),
        (Asked, "other", "Tom has 3. What is left?", None),
        (Asked, "test1", "Is 2+2 40?", None),
        (Live, "other", "Is 2+2 4?", "test1"),
        (Live, "test1", "Is 3+3 6?", None),
        (Rooms, "other", "you are in room 4", "test0"),
        (Rooms, "test0", "You are in room 5.", None),
        (Secret, "other", "Guess the room.", None),
        (Secret, "test0", "Guess the room.", "test0"),
        (Shuffled, "test0", "Room 4, door 77.", "test0"),
        (Seeded, "train-3", "A lake.", None),
        (Seeded, "test-3", "A lake.", "test-3"),
        (MIX, "test1", "Is 2+2 4?", "a/test1"),
        (MIX, "test0", "You are in room 4.", "r/test0"),
    ],
)
def test_a_log_is_refused_for_what_it_says(env, name, opening, leaked):
    check = partial(load_tasks(env, 5).refuse_held_out, [Episode(name, (Step(opening, "a", 1.0),))], "log")
    if leaked:
        with pytest.raises(SaltusError, match=f"log has the task '{leaked}'.* held out"):
            check()
    else:
        check()


def test_a_question_counts_once_and_a_run_that_tested_both_spellings_keeps_them(tmp_path):
    tests = [("What is 2+2?", "4"), ("what is  2 + 2", "4"), ("Is A > b?", "1"), ("Is a > B?", "0")]
    rows = [{"id": str(i), "problem": q, "answer": a, "split": "test"} for i, (q, a) in enumerate(tests)]
    rows.append({"problem": "What is 1+1?", "answer": "2", "split": "train"})
    (file := tmp_path / "tasks.jsonl").write_text("\n".join(map(json.dumps, rows)))
    tasks = load_tasks(partial(Math, file=file), 30)
    assert sorted(task.id for task in tasks.splits["test"]) in (["0", "2", "3"], ["1", "2", "3"])

    (tmp_path / "tasks.json").write_text(json.dumps({"test": list("0123")}))
    resumed = as_first_split(SimpleNamespace(held_out=tmp_path, path=tmp_path), tasks)
    assert [task.id for task in resumed.splits["test"]] == list("0123")
