"""In a game of two sides, whose words reach the environment."""

from functools import partial

from support.registered import loaded
from support.roles import QuickNim, Script, perform

from saltus import Task
from saltus.aio import run_sync
from saltus.rollout import Attempt, RolloutSettings
from saltus.rollout.episodes import play_one

AGENTS = loaded("agent")


def actions(episode):
    return [step.action for step in episode.steps]


async def take_two(env, seed):
    return "2"


def test_the_model_plays_both_sides_in_training_and_one_in_evaluation():
    play = partial(perform, AGENTS["self_play"], QuickNim, opponent=f"{__name__}:take_two")  # A pile of 8.
    assert actions(play(*"22211")[0]) == list("22211")
    assert actions(play(*"111", group=None)[0]) == list("121212")


def test_both_sides_reason_if_asked():
    script, agent = Script(*"22211"), AGENTS["self_play"]
    attempt = Attempt(Task("task"), 0, "0", "g")
    run_sync(
        play_one(attempt, QuickNim, RolloutSettings(), lambda game: agent(game, script, reasoning_tokens=3))
    )
    assert [options["reasoning_tokens"] for options in script.options] == [3] * 5
