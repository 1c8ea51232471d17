import json
from random import Random

import pytest

from saltus import SaltusError
from saltus.envs.log import Log

SPLITS = ("train", "validation", "test")


def log_of(path, rows, **settings):
    path.parent.mkdir(exist_ok=True)
    path.write_text("\n".join(map(json.dumps, rows)))
    return Log(path, **settings)


def chat_row(*texts):
    return [{"role": ("user", "assistant")[i % 2], "content": text} for i, text in enumerate(texts)]


def questions(log, step=0):
    """The number that each split's episodes ask about."""
    members = {split: [i for task in log.tasks(split) for i in task.data["members"]] for split in SPLITS}
    assert sorted(i for listed in members.values() for i in listed) == list(range(len(log.episodes)))
    return {
        split: {int(log.episodes[i].steps[step].observation.split()[1]) for i in members[split]}
        for split in SPLITS
    }


FORMS = {
    "nameless": lambda ask, reply, line: {"messages": chat_row(ask, reply)},
    "named by line": lambda ask, reply, line: {
        "task_id": line,
        "messages": chat_row(ask, reply, "More.", "No."),
    },
    "under many system prompts": lambda ask, reply, line: {"system": reply, "messages": chat_row(ask, reply)},
    "completions": lambda ask, reply, line: {"prompt": ask, "completion": reply},
    "preferences": lambda ask, reply, line: {"prompt": ask, "chosen": reply, "rejected": "No."},
    "steps": lambda ask, reply, line: {"task_id": line, "steps": [{"observation": ask, "action": reply}]},
    "rows": lambda ask, reply, line: {"episode_id": line, "observation": ask, "action": reply},
    "react": lambda ask, reply, line: {"traj": f"{ask}\n> {reply}\nDone."},
}


@pytest.mark.integration
@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("form", FORMS)
def test_the_split_depends_only_on_what_the_tasks_say(tmp_path, form, seed):
    rng = Random(seed)
    numbers = rng.sample(range(10_000), 60)

    def sides(name, asked):
        spelled = (rng.choice(["Item {} ?", "item  {} ?", "ITEM {}\n?"]).format(number) for number in asked)
        rows = [FORMS[form](ask, f"say {rng.random()}", line) for line, ask in enumerate(spelled)]
        return questions(log_of(tmp_path / name, rows, held_out=0.4))

    first = sides("a/log.jsonl", numbers + rng.choices(numbers, k=60))
    assert sum(map(len, first.values())) == 60 and all(first.values())
    assert sides("b/moved.jsonl", rng.sample(numbers, 60)) == first
    grown = sides("a/grown.jsonl", [*range(10_000, 10_040), *numbers])
    assert all(first[split] <= grown[split] for split in SPLITS)


def test_a_moved_log_names_its_tasks_as_before(tmp_path):
    rows = [{"messages": chat_row(f"Item {n}", "Yes.")} for n in range(30)]
    here, there = (log_of(tmp_path / folder / "log.jsonl", rows) for folder in "ab")
    assert [here.tasks(split) for split in SPLITS] == [there.tasks(split) for split in SPLITS]


def test_attempts_at_a_task_stay_together_and_the_share_is_kept(tmp_path):
    rows = [
        {"task_id": n, "messages": chat_row(f"Item {n} try {k}", "Yes.")}
        for n in range(400)
        for k in range(4)
    ]
    sizes = [len(side) for side in questions(log_of(tmp_path / "log.jsonl", rows, held_out=0.2)).values()]
    assert sum(sizes) == 400 and sizes[1:] == pytest.approx([40, 40], abs=15)


def test_conversations_that_open_alike_are_split_by_what_follows(tmp_path):
    calls = [
        chat_row("Hi.", "Hello.", f"Item {n}", "Yes.", *["Sure?", "Yes."] * k)
        for n in range(40)
        for k in (0, 1)
    ]
    sides = questions(
        log_of(tmp_path / "log.jsonl", [{"messages": messages} for messages in calls], held_out=0.5), 1
    )
    assert sum(map(len, sides.values())) == 40 and all(sides.values())


def test_one_question_cannot_be_split(tmp_path):
    log = log_of(
        tmp_path / "log.jsonl", [{"task_id": n, "messages": chat_row("Why?", f"{n}")} for n in range(9)]
    )
    with pytest.raises(SaltusError, match="say the same"):
        log.tasks("train")


def test_two_tasks_are_enough(tmp_path):
    for held_out in (0.001, 0.999):
        rows = [{"messages": chat_row(f"Item {n}", "Yes.")} for n in range(2)]
        sides = questions(log_of(tmp_path / "log.jsonl", rows, held_out=held_out))
        assert len(sides["train"]) == len(sides["test"]) == 1


def test_a_stated_split_is_kept_and_takes_its_equals_along(tmp_path):
    rows = [{"messages": chat_row(f"Item {n}", "Yes."), "split": "train"} for n in range(50)]
    rows += [
        {"messages": chat_row(f"Item {n}", "No."), "split": name} for n, name in ((0, "test"), (50, "dev"))
    ]
    sides = questions(log_of(tmp_path / "log.jsonl", rows))
    assert sides == {"train": set(range(1, 50)), "validation": {50}, "test": {0}}


def test_thoughts_are_imitated_only_if_asked_for(tmp_path):
    rows = [
        {"task_id": n, "steps": [{"observation": f"{n}", "action": "n", "thought": "Hm."}]} for n in range(2)
    ]
    for settings, reply in ({}, "n"), ({"thoughts": True}, "<think>Hm.</think>\n\nn"):
        env = log_of(tmp_path / "log.jsonl", rows, **settings)
        env.reset(env.tasks("train")[0], 0)
        assert env.expert() == reply
