import random
from concurrent.futures import ThreadPoolExecutor
from typing import get_args

import pytest
from support.third_party import assert_sound, play_out, total

from saltus import subprocesses
from saltus.envs.adapters import jvm
from saltus.envs.adapters.textworld_express import Name, TextWorldExpress
from saltus.errors import SaltusError

pytestmark = pytest.mark.slow

SMALL = {"numLocations": 1, "numItemsToPutAway": 1, "includeDoors": 0, "limitInventorySize": 0}


def small(**settings):
    return TextWorldExpress(options=SMALL, **settings)


@pytest.mark.parametrize("game", get_args(Name))
def test_the_gold_path_wins(game, monkeypatch):
    monkeypatch.setattr("saltus.envs.adapters.textworld_express.in_own_process", lambda: True)
    env = TextWorldExpress(game, max_steps=500)
    outcomes = play_out(env, env.tasks("test")[0])
    assert outcomes[-1].success and total(outcomes) == pytest.approx(1)


@pytest.mark.parametrize("game", [game for game in get_args(Name) if game != "sorting"])
def test_a_game_is_not_disturbed_by_others_of_its_generator(game):
    def episode(meddle):
        rng = random.Random(0)

        def choose(env, seen):
            if meddle:
                other.step(other.reset(tasks[len(env.played) % 2], 0).choices[-1])
            return rng.choice(seen.choices)

        return play_out(env, tasks[0], choose)

    env, other = TextWorldExpress(game, max_steps=8), TextWorldExpress(game)
    tasks = env.tasks("train")
    assert episode(meddle=False) == episode(meddle=True)


def test_sorting_needs_a_jvm_to_itself():
    with pytest.raises(SaltusError, match=r"set env\.process=true"):
        TextWorldExpress("sorting")
    assert_sound("textworld_express", game="sorting", process=True, max_steps=4)


def test_held_out_games_have_things_that_training_never_shows():
    def things(split):
        starts = (env.reset(task, 0) for task in env.tasks(split)[:100])
        return {choice for seen in starts for choice in seen.choices if choice.startswith("take")}

    env = small()
    assert len(things("test")) > 10 and not things("test") & things("train")


def test_settings_shorten_the_game_and_pay_only_a_win():
    plain, short = small(), small(hide=["look", "inventory"], brief=True, partial_credit=False)
    task = plain.tasks("train")[2]
    assert plain.reset(task, 0).choices == ["inventory", "look around", "take flour"]
    seen = short.reset(task, 0)
    assert seen.content == "You are in the pantry. folding chair. shelf. flour."
    assert seen.choices == ["take flour"]
    assert [outcome.reward for outcome in play_out(plain, task)] == [0, 0.5, 0.5]
    assert [outcome.reward for outcome in play_out(short, task)] == [0, 1]


def test_nonsense_costs_a_step_and_changes_nothing():
    env = small(max_steps=2)
    seen = env.reset(env.tasks("train")[2], 0)
    refused, taken = env.step("help"), env.step(" Take flour.\nand more")
    assert not refused.valid and not refused.truncated and refused.observation.state == seen.state
    assert taken.valid and taken.truncated and not taken.success and taken.observation.state != seen.state


def test_games_on_many_threads_of_one_jvm_play_as_they_do_alone():
    def episode(task):
        env, rng = small(max_steps=6), random.Random(task.id)
        outcomes = play_out(env, task, lambda env, seen: rng.choice(seen.choices))
        env.close()
        return outcomes

    tasks = small().tasks("train")[:48]
    with ThreadPoolExecutor(16) as pool:
        assert list(pool.map(episode, tasks)) == list(map(episode, tasks))


def test_closing_frees_the_game_in_the_jvm():
    env = small()
    env.close()
    with pytest.raises(Exception, match="does not exist"):
        env.server.getTaskDescription()


def test_the_jvm_ends_with_the_run_and_the_next_run_gets_another():
    with subprocesses.dismissed():
        child = jvm._running[small().jar][0]
    assert child.poll() is not None
    assert_sound("textworld_express")


def test_mistakes_are_named(monkeypatch, tmp_path):
    with pytest.raises(SaltusError, match="Known properties: numLocations"):
        TextWorldExpress(options={"rooms": 1})
    with pytest.raises(SaltusError, match="max_steps must be at least 1"):
        small(max_steps=0)
    monkeypatch.setenv("JAVA_HOME", str(tmp_path))
    with pytest.raises(SaltusError, match="needs Java"):
        jvm.gateway("another.jar")
