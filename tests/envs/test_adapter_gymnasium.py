from pathlib import Path

import pytest
from support.third_party import assert_sound, play_out, total

from saltus import Task
from saltus.envs import Transition
from saltus.envs.adapters.gymnasium import Gymnasium
from saltus.errors import SaltusError

FIRST = Task("first", {"seed": 0})
MANUAL = (Path(__file__).parents[2] / "docs/reference/games.md").read_text()
POLE = MANUAL.partition("```python\n")[2].partition("```")[0]


def test_taxis_starts_are_parted_and_its_expert_delivers():
    env = Gymnasium(seeds=400)
    starts = {split: {env.reset(t, 0).content for t in env.tasks(split)} for split in ("train", "test")}
    assert len(starts["test"]) == len(env.tasks("test")) > 15 and not starts["train"] & starts["test"]
    for task in env.tasks("test"):
        outcomes = play_out(env, task)
        assert outcomes[-1].success and total(outcomes) == 21 - len(outcomes)


def test_taxi_offers_legal_moves_and_nonsense_is_no_cheaper_than_driving():
    env = Gymnasium()
    seen = env.reset(FIRST, 0)
    assert seen.content == "Taxi: row 3, column 0. Passenger: row 4, column 3. Destination: row 4, column 0."
    assert seen.choices == ["south", "north"]
    outcomes = [env.step(action) for action in ("fly", "drop off", "North.")]
    assert [(o.valid, o.reward) for o in outcomes] == [(False, -1), (False, -10), (True, -1)]


def test_the_cliff_is_won_at_a_loss_and_has_a_step_limit(caplog):
    env = Gymnasium("CliffWalking-v1", max_steps=15, seeds=5)
    outcomes = play_out(env, env.tasks("test")[0])
    assert outcomes[-1].success and total(outcomes) == -13 and "only 1 distinct starts" in caplog.text
    lost = play_out(env, FIRST, lambda env, seen: "up")
    assert len(lost) == 15 and lost[-1].truncated and not lost[-1].success


def test_transitions_merge_repeats_and_agree_with_play_under_other_luck():
    env = Gymnasium("CliffWalking-v1", options={"is_slippery": True})
    start, table = env.reset(FIRST, 0), env.transitions()
    assert len(table.situations) == 37 and table.situations[0].observation == start
    assert set(table.situations[0].moves["left"]) == {
        Transition(2 / 3, "36", -1),
        Transition(1 / 3, "24", -1),
    }
    reached = set()
    for seed in range(12):
        branch = env.fork()
        branch.reseed(seed)
        reached.add(branch.step("left").observation.state)
    assert reached == {"36", "24"}
    assert not hasattr(Gymnasium(options={"fickle_passenger": True}), "transitions")


def test_a_users_describer_serves_any_discrete_environment(tmp_path):
    (file := tmp_path / "pole.py").write_text(POLE)
    env = Gymnasium("CartPole-v1", f"{file}:Pole", max_steps=3)
    assert total(play_out(env, FIRST, lambda env, seen: seen.content.split()[-1])) == 3
    assert env.instructions == "Actions: left, right."
    assert not hasattr(env, "expert") and not hasattr(env, "transitions")
    for game, why in {"Pendulum-v1": "only Discrete", "Taxi-v4": "6 actions", "Taxi-v3": "Taxi-v4"}.items():
        with pytest.raises(SaltusError, match=why):
            Gymnasium(game, f"{file}:Pole")
    with pytest.raises(SaltusError, match="unknown describer 'CartPole'"):
        Gymnasium("CartPole-v1")


@pytest.mark.slow
@pytest.mark.parametrize("level", ["GoToLocal", "PickupLoc", "OpenDoor"])
def test_babyais_bot_wins_in_silence_even_after_a_detour(level, capsys):
    env = Gymnasium(f"BabyAI-{level}-v0", seeds=60)
    for task in env.tasks("test"):
        assert play_out(env, task)[-1].success
        assert play_out(env, task, lambda env, _: "turn left" if env.steps == 1 else env.expert())[-1].success
    assert not capsys.readouterr().out


@pytest.mark.slow
def test_babyais_view_is_told_from_where_the_agent_stands():
    from minigrid.core.world_object import Ball, Door, Key

    env = Gymnasium("BabyAI-GoToLocal-v0")
    env.reset(FIRST, 0)
    game = env.game.unwrapped
    for x in range(1, 7):
        for y in range(1, 7):
            game.grid.set(x, y, None)
    game.agent_pos, game.agent_dir, game.carrying = (2, 3), 3, Key("blue")  # Facing the top.
    game.grid.set(3, 1, Ball("red"))
    game.grid.set(2, 0, Door("green", is_locked=True))
    env.step("turn left")
    seen = env.step("turn right").observation
    assert seen.content == (
        "You see: wall 2 left; red ball 2 ahead, 1 right; locked green door 3 ahead. You carry a blue key."
    )


@pytest.mark.slow
def test_check_env_finds_no_fault_in_babyai():
    assert_sound("gymnasium", game="BabyAI-GoToLocal-v0", seeds=50)
