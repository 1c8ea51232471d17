"""The real engine, domain and grammar, on a kitchen of our own."""

import json

import pytest
from benchmark_cases import opened, played

from saltus import SaltusError
from saltus.cli import main
from saltus.envs.adapters.alfworld import ALFWorld

pytestmark = pytest.mark.slow

PICK = "pick_and_place_simple-Egg-None-Shelf-1"
WIN = [
    "go to fridge 1",
    "open fridge 1",
    "take egg 1 from fridge 1",
    "go to shelf 1",
    "move egg 1 to shelf 1",
]


@pytest.fixture
def data(alfworld_data):
    return alfworld_data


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


def test_a_comparison_reports_by_split_and_type(data, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr("saltus.train.setup.VOCABULARY_EPISODES", 1)
    small = "model.name=tiny env.max_steps=2 train.updates=1 train.minibatches=2 rollout.tasks=1"
    small += " rollout.group_size=2 rollout.reply_tokens=4 rollout.concurrency=1"
    command = [
        "compare",
        "alfworld",
        "--methods",
        "grpo,salt",
        "--seeds",
        "1",
        "--out",
        str(tmp_path / "runs"),
    ]
    main([*command, *(word for setting in small.split() for word in ("--set", setting))])
    rows = json.loads((tmp_path / "runs/comparison.json").read_text())["rows"]
    kinds = {"split=seen", "split=unseen", "type=pick", "type=heat"}
    assert kinds <= set(capsys.readouterr().out.split())
    kinds |= {"split=seen type=pick", "split=unseen type=heat"}
    assert {row["variant"]: set(row["by_kind"]) for row in rows} == {"grpo": kinds, "salt": kinds}
