import json
import os
import random
import re
import subprocess
import sys
from pathlib import Path

import pytest

from saltus import SaltusError, Task, parts, registry
from saltus.envs.house import House

SPLITS = ("train", "validation", "test")
EASY = {"kinds": ("place",), "places": 3, "closed": False}
PAGE = (Path(__file__).parents[2] / "docs/reference/toy-tasks.md").read_text(encoding="utf-8")
MUG = {
    "kind": "clean",
    "thing": "mug",
    "target": "shelf",
    "places": ["table", "fridge", "shelf", "desk", "sink", "stove"],
    "things": {"egg": "table", "mug": "fridge", "pan": "fridge", "cup": "desk"},
}
FETCH = ("go to fridge", "open fridge", "take mug")
SOLVE = (*FETCH, "go to sink", "clean mug", "go to shelf", "place mug")


def after(*actions, max_steps=20, **changes):
    """The house of `MUG` after `actions`, and the last outcome."""
    house = House(max_steps=max_steps)
    house.reset(Task("mug", MUG | changes), 0)
    outcomes = [house.step(action) for action in actions]
    assert all(outcome.valid for outcome in outcomes[:-1])
    return house, outcomes[-1] if outcomes else None


def state_after(*actions):
    return after(*actions)[1].observation.state


def follow_expert(house):
    """The expert's actions, each with what it then saw. It must win, and be paid only then."""
    transcript = []
    while True:
        action = house.expert()
        outcome = house.step(action)
        transcript.append((action, outcome.observation.content))
        assert outcome.valid and not outcome.truncated
        assert outcome.reward == outcome.success == outcome.terminated
        if outcome.terminated:
            return transcript


def wander(house, task, rng):
    """The observations of uniformly random legal play."""
    observation = house.reset(task, 0)
    for _ in range(house.max_steps):
        yield observation
        outcome = house.step(rng.choice(observation.choices))
        observation = outcome.observation
        if outcome.terminated:
            return


def goal(task):
    return task.data["kind"], task.data["thing"], task.data["target"]


@pytest.mark.integration
@pytest.mark.parametrize(("settings", "lengths"), [({}, range(4, 16)), (EASY, range(4, 7))])
@pytest.mark.parametrize("split", SPLITS)
def test_the_expert_solves_every_task_and_covers_the_range(settings, lengths, split):
    house, taken = House(**settings), set()
    for task in house.tasks(split):
        house.reset(task, 0)
        taken.add(len(follow_expert(house)))
    assert taken == set(lengths)


def test_the_longest_task_of_the_largest_house_fits_the_default_limit():
    house, taken = House(kinds=("clean_heat",), places=6), []
    for task in house.tasks("test"):
        house.reset(task, 0)
        taken.append(len(follow_expert(house)))
    assert max(taken) == 19


def test_the_expert_recovers_from_random_play():
    house, rng = House(max_steps=100), random.Random(0)
    for task in house.tasks("test")[:60]:
        for step, _ in enumerate(wander(house, task, rng)):
            if step % 4 == 0 and step < 80:
                assert len(follow_expert(house.fork())) <= 16


def test_the_expert_acts_on_the_transcript_alone():
    advice = {}
    for hiding_place in ("table", "fridge", "shelf", "desk"):
        house, task = House(), Task("mug", MUG | {"things": {"egg": "table", "mug": hiding_place}})
        for seed in range(40):
            history = ()
            for observation in wander(house, task, random.Random(seed)):
                history += (observation.content, observation.choices)
                advice.setdefault(history, {})[hiding_place] = house.expert()
    assert sum(len(by_place) > 1 for by_place in advice.values()) > 100
    assert all(len(set(by_place.values())) == 1 for by_place in advice.values())


def test_the_transcript_in_the_docs_is_real():
    house, _ = after()
    shown = " ".join(PAGE.split())
    assert house.instructions in shown
    assert " ".join(f"> {action} {seen}" for action, seen in follow_expert(house)) in shown


def test_exactly_the_choices_are_valid():
    house, rng = House(), random.Random(0)
    for task in house.tasks("test")[:10]:
        nouns = [*task.data["places"], *task.data["things"], "door", "hand"]
        verbs = ("go to", "open", "take", "clean", "heat", "place")
        commands = [f"{verb} {noun}" for verb in verbs for noun in nouns]
        for observation in wander(house, task, rng):
            outcomes = {command: house.fork().step(command) for command in commands}
            assert sorted(c for c in commands if outcomes[c].valid) == sorted(observation.choices)
            assert all(o.valid == (o.observation.state != observation.state) for o in outcomes.values())


@pytest.mark.parametrize(
    ("before", "free", "plain"),
    [
        ((), "go sink", "go to sink"),
        ((), "  Go to the Sink.\n", "go to sink"),
        (FETCH[:1], "Open up the fridge!", "open fridge"),
        (FETCH[:2], "pick up mug", "take mug"),
        (FETCH[:2], "take a mug from the fridge", "take mug"),
        (SOLVE[:4], "clean mug at sink", "clean mug"),
        (SOLVE[:4], "wash the mug", "clean mug"),
        (SOLVE[:6], "put mug in shelf", "place mug"),
        (SOLVE[:6], "put down the clean mug", "place mug"),
    ],
)
def test_free_text_is_read_leniently(before, free, plain):
    outcome = after(*before, free)[1]
    assert outcome.valid and outcome == after(*before, plain)[1]


@pytest.mark.parametrize(
    ("before", "action"),
    [
        *((FETCH, action) for action in ("", ".", "go", "dance", "go to moon", "go to sink and clean mug")),
        (FETCH[:1], "take mug"),  # The fridge is closed.
        (FETCH[:2], "open fridge"),
        (FETCH[:2], "take egg"),  # It is elsewhere.
        (FETCH[:2], "place mug"),
        (FETCH, "take pan"),  # The hand is full.
        (FETCH, "clean mug"),
        (FETCH, "put mug on shelf"),  # It must not land in the fridge instead.
        (SOLVE[:4], "heat mug"),
        (("go to table", "take egg", "go to fridge"), "place egg"),
    ],
)
def test_an_invalid_action_changes_nothing(before, action):
    house, earlier = after(*before)
    outcome = house.step(action)
    assert (outcome.valid, outcome.reward, outcome.terminated) == (False, 0, False)
    assert outcome.observation.content == f"Cannot do that. {earlier.observation.content}"
    assert outcome.observation.state == earlier.observation.state
    assert outcome.observation.choices == earlier.observation.choices


def test_only_the_right_thing_in_the_right_state_and_place_wins():
    clean, heat = ("go to sink", "clean mug"), ("go to stove", "heat mug")
    deliver = ("go to shelf", "place mug")
    assert not after(*FETCH, *deliver)[1].terminated
    assert not after(*FETCH, *heat, *deliver)[1].terminated
    assert not after(*FETCH, *clean, "go to desk", "place mug")[1].terminated
    assert not after(*SOLVE, thing="pan")[1].terminated
    assert not after(*SOLVE, kind="clean_heat")[1].terminated
    assert after(*FETCH, *heat, *clean, *deliver, kind="clean_heat")[1].success
    assert after(*SOLVE, kind="place")[1].success


def test_the_step_limit_truncates_but_a_win_on_the_last_step_is_paid():
    won = after(*SOLVE, max_steps=7)[1]
    assert (won.reward, won.terminated, won.truncated) == (1, True, False)
    for last in ("go to desk", "nonsense"):
        late = after(*SOLVE[:6], last, max_steps=7)[1]
        assert (late.reward, late.terminated, late.truncated, late.success) == (0, False, True, False)


def test_a_fork_is_independent():
    house, _ = after(*FETCH, max_steps=7)
    twin = house.fork()
    for action in ("place mug", "take pan", "go to desk"):
        assert twin.step(action).valid
    assert [action for action, _ in follow_expert(house)] == list(SOLVE[3:])
    last = twin.step("go to sink")
    assert last.truncated and last.observation.content == "At sink: nothing. Holding pan."


def test_equal_situations_have_one_key_whatever_the_path():
    table, desk, sink = "go to table", "go to desk", "go to sink"
    assert state_after(table, desk, sink) == state_after(desk, table, sink)
    assert state_after(table) == state_after(table, "take egg", "place egg")
    assert state_after(table) == state_after("go to fridge", sink, table)  # Neither showed anything new.


def test_situations_that_look_alike_have_different_keys():
    paths = [
        (),
        ("go to table",),
        ("go to table", "go to desk"),
        ("go to table", "take egg", "go to desk", "place egg"),
        (*FETCH, "place mug"),
        (*FETCH, "go to sink", "clean mug", "go to fridge", "place mug"),
        (*FETCH, "go to stove", "heat mug", "go to fridge", "place mug"),
    ]
    seen = [after(*path, "go to sink")[1].observation for path in paths]
    assert len({observation.content for observation in seen}) == 1
    assert len({observation.state for observation in seen}) == len(paths)


def test_no_held_out_goal_is_trained_on_under_any_settings():
    houses = [House(), House(**EASY)]
    train, validation, test = ({goal(t) for house in houses for t in house.tasks(split)} for split in SPLITS)
    assert not (train & validation or train & test or validation & test)


@pytest.mark.parametrize(
    ("settings", "row"), [({}, "| Default | {} | {} | {} |"), (EASY, "| Easy | {} | {} | {} |")]
)
def test_the_task_lists(settings, row):
    house = House(**settings)
    lists = [house.tasks(split) for split in SPLITS]
    assert row.format(*(f"{len(tasks):,} ({len(set(map(goal, tasks))):,})" for tasks in lists)) in PAGE
    tasks = [task for tasks in lists for task in tasks]
    assert len({task.id for task in tasks}) == len({json.dumps(task.data) for task in tasks}) == len(tasks)
    train, validation, test = (set(re.findall(r"\w+", json.dumps([t.data for t in ts]))) for ts in lists)
    assert validation | test <= train
    lists[2].clear()
    assert house.tasks("test")


def test_tasks_and_keys_are_the_same_in_every_process():
    code = """
from saltus.envs.house import House
house = House()
print([(task, house.reset(task, 0), house.instructions) for task in house.tasks("test")])
"""
    printed = {
        subprocess.check_output([sys.executable, "-c", code], env=os.environ | {"PYTHONHASHSEED": seed})
        for seed in "12"
    }
    assert len(printed) == 1


def test_settings_shape_the_tasks():
    tasks = House(kinds=("heat",), places=2, closed=False).tasks("test")
    assert {task.data["kind"] for task in tasks} == {"heat"}
    assert {tuple(task.data["places"][2:]) for task in tasks} == {("stove",)}
    house = House()
    for task in tasks[:50]:
        house.reset(task, 0)
        assert not any(action.startswith("open") for action, _ in follow_expert(house))


@pytest.mark.parametrize("given", [{"kinds": []}, {"kinds": ["cook"]}, {"places": 1}, {"places": 7}])
def test_bad_settings_are_refused(given):
    with pytest.raises(SaltusError, match=next(iter(given))):
        parts.settings(registry.load("env", "house"), given)
