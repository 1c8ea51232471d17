"""The real engine, domain and grammar, on a kitchen of our own."""

import importlib.util
import json
from pathlib import Path

import pytest
from benchmark_cases import opened, played

from saltus import SaltusError
from saltus.envs.adapters.alfworld import ALFWorld
from saltus.train import train

pytestmark = pytest.mark.slow

PROBLEM = """
(define (problem kitchen) (:domain alfred)
  (:objects
    agent1 - agent
    Egg_bar_a Mug_bar_a - object
    Fridge_bar_a Microwave_bar_a Shelf_bar_a - receptacle
    loc_bar_0 loc_bar_1 loc_bar_2 loc_bar_3 - location
    EggType MugType KnifeType ButterKnifeType - otype
    FridgeType MicrowaveType ShelfType SinkBasinType - rtype)
  (:init
    (atLocation agent1 loc_bar_0)
    (receptacleAtLocation Fridge_bar_a loc_bar_1) (receptacleType Fridge_bar_a FridgeType)
    (receptacleAtLocation Microwave_bar_a loc_bar_2) (receptacleType Microwave_bar_a MicrowaveType)
    (receptacleAtLocation Shelf_bar_a loc_bar_3) (receptacleType Shelf_bar_a ShelfType)
    (openable Fridge_bar_a) (canContain ShelfType EggType) (canContain ShelfType MugType)
    (objectType Egg_bar_a EggType) (pickupable Egg_bar_a) (heatable Egg_bar_a)
    (objectType Mug_bar_a MugType) (pickupable Mug_bar_a)
    (inReceptacle Egg_bar_a Fridge_bar_a) (objectAtLocation Egg_bar_a loc_bar_1)
    (inReceptacle Mug_bar_a Shelf_bar_a) (objectAtLocation Mug_bar_a loc_bar_3))
  (:goal (and (inReceptacle Egg_bar_a Shelf_bar_a) {also})))
"""
PICK, HEAT = "pick_and_place_simple-Egg-None-Shelf-1", "pick_heat_then_place_in_recep-Egg-None-Shelf-1"
WIN = [
    "go to fridge 1",
    "open fridge 1",
    "take egg 1 from fridge 1",
    "go to shelf 1",
    "move egg 1 to shelf 1",
]


@pytest.fixture
def data(tmp_path, monkeypatch):
    monkeypatch.setenv("ALFWORLD_DATA", str(root := tmp_path / "data"))
    logic = Path(importlib.util.find_spec("alfworld").origin).parent / "data"
    for folder, solvable in {
        f"train/{PICK}/a": True,
        f"train/{PICK}/unsolvable": False,
        "train/pick_and_place_simple-EggSliced-None-Shelf-1/a": True,
        "train/pick_and_place_with_movable_recep-Egg-Mug-Shelf-1/a": True,
        f"valid_seen/{PICK}/b": True,
        f"valid_unseen/{HEAT}/c": True,
    }.items():
        hot = HEAT in folder
        game = {
            "pddl_domain": (logic / "alfred.pddl").read_text(),
            "grammar": (logic / "alfred.twl2")
            .read_text()
            .replace("UNKNOWN GOAL", f"put {'a hot' if hot else 'an'} egg in shelf"),
            "pddl_problem": PROBLEM.format(also="(isHot Egg_bar_a)" * hot),
            "solvable": solvable,
        }
        (place := root / "json_2.1.1" / folder).mkdir(parents=True)
        (place / "game.tw-pddl").write_text(json.dumps(game))
    return root


def test_a_game_in_its_own_process(data):
    make, tasks = opened(name="alfworld", success_reward=10, max_steps=8)
    assert [task.id for task in tasks["train"]] == [f"train/{PICK}/a"]
    assert (len(tasks["validation"]), len(tasks["test"])) == (0, 2)
    game = played(make, tasks["train"][0], "fly", "Look", " Go to  fridge 1\n", "look", *WIN[1:])
    assert game.instructions.endswith("Your task is to: put an egg in shelf.")
    assert game.steps[0].observation.startswith("You are in the middle of a room.")
    assert game.steps[1].observation == "Nothing happens."
    assert [(step.valid, step.reward) for step in game.steps] == [(False, 0), *[(True, 0)] * 6, (True, 10)]
    assert (game.success, game.ending, game.details) == (True, "finished", {"split": "train", "type": "pick"})
    states = [step.state for step in game.steps]
    assert [states.index(state) for state in states] == [0, 0, 0, 3, 3, 5, 6, 7]
    again = played(make, tasks["train"][0], *WIN[:2], *["inventory"] * 6)  # In the same interpreter.
    assert [step.state for step in again.steps[:3]] == [states[0], states[3], states[5]]
    assert (again.success, again.ending) == (False, "turn_limit")
    assert "take egg 1 from fridge 1" in again.observation.choices and "help" not in again.observation.choices


def test_the_expert_plans_again_after_a_detour(data, monkeypatch):
    monkeypatch.setattr("sys.argv", [])
    env = ALFWorld(data)
    env.reset(env.tasks("test")[1], 0)
    assert env.details() == {"split": "unseen", "type": "heat"} and env.expert() == "go to fridge 1"
    env.step("go to shelf 1")
    outcome, moves = env.step("take mug 1 from shelf 1"), []
    while not (outcome.terminated or outcome.truncated):
        moves.append(env.expert())
        assert moves[-1] in outcome.observation.choices
        outcome = env.step(moves[-1])
    assert (outcome.reward, outcome.success) == (1, True) and "heat egg 1 with microwave 1" in moves


def test_missing_or_damaged_data_gives_the_command(data, tmp_path):
    with pytest.raises(SaltusError, match=f"run alfworld-download --data-dir {tmp_path}$"):
        ALFWorld(tmp_path).tasks("train")
    (data / f"json_2.1.1/train/{PICK}/a/game.tw-pddl").write_text('{"pddl')
    with pytest.raises(SaltusError, match="is damaged; run alfworld-download"):
        ALFWorld().tasks("train")
    with pytest.raises(SaltusError, match="max_steps"):
        ALFWorld(max_steps=0)


def test_the_recipe_trains_and_reports_by_split_and_type(data, tmp_path, monkeypatch):
    monkeypatch.setattr("saltus.train.setup.VOCABULARY_EPISODES", 1)
    small = {"tasks": 1, "group_size": 2, "reply_tokens": 4, "concurrency": 1}
    changes = {
        "model.name": "tiny",
        "env.max_steps": 2,
        "rollout": small,
        "train": {"updates": 1, "minibatches": 2},
    }
    train("alfworld", changes, out=tmp_path / "run")
    after = json.loads((tmp_path / "run/summary.json").read_text())["after"]
    assert after["episodes"] == 2
    assert {key: set(parts) for key, parts in after["by"].items()} == {
        "split": {"seen", "unseen"},
        "type": {"pick", "heat"},
    }
