"""What each role of an agent is shown, and whose words reach the environment."""

from functools import partial

import pytest
from support.games import Talk
from support.registered import loaded
from support.roles import Echo, Lookup, QuickNim, Script, perform

from saltus import SaltusError, Task
from saltus.aio import run_sync
from saltus.methods.eapo.agent import CHANCE, REFUSAL
from saltus.rollout import Attempt, RolloutSettings
from saltus.rollout.episodes import play_one

AGENTS = loaded("agent")

LOOKUP = partial(Lookup, turns=9)
FOUND = "search blue: see two"


def actions(episode):
    return [step.action for step in episode.steps]


def test_agentflow_plays_the_executors_command_and_stops_when_verified():
    lines = ["a colour", "try it", "search red", "continue", "other", "search blue", "stop", "answer two"]
    episode, asked = perform(AGENTS["agentflow"], LOOKUP, *lines, free_text=True)
    assert episode.success and actions(episode) == ["search red", "search blue", "answer two"]
    missed = "search red: see nothing"
    assert asked == [
        ("analyst", "find blue"),
        ("planner", "find blue\na colour"),
        ("executor", "try it"),
        ("verifier", f"find blue\n{missed}"),
        ("planner", f"find blue\na colour\n{missed}"),
        ("executor", "other"),
        ("verifier", f"find blue\n{missed}\n{FOUND}"),
        ("generator", f"find blue\n{missed}\n{FOUND}"),
    ]


def test_an_environment_with_no_answers_is_refused():
    with pytest.raises(SaltusError, match="none of the environment's choices starts with"):
        perform(AGENTS["agentflow"], partial(Talk, choices=["a"]), "a", "a", turns=1, analysis_tokens=0)


def test_a_planner_sees_only_reports_and_each_worker_starts_afresh():
    lines = ["search red", "search red", "done", "no luck", "search blue", "search red", "search blue", "two"]
    episode, asked = perform(AGENTS["delegating"], LOOKUP, *lines, "answer two", subtasks=2, worker_turns=2)
    assert episode.success and actions(episode) == ["search red", "search red", "search blue", "answer two"]
    assert [role[0] for role, _ in asked] == list("pwwwpwwwp")
    assert asked[5] == ("worker", "find blue\nsearch blue")
    assert asked[-1] == ("planner", "find blue\nsearch red: no luck\nsearch blue: two")


def test_the_planners_workflow_decides_who_works():
    lines = ["rewrite search select", "which?", "search red", "drop", "search", "search blue", "answer"]
    episode, asked = perform(AGENTS["workflows"], LOOKUP, *lines, "answer two")
    roles = "planner rewriter searcher selector planner searcher planner answerer"
    assert episode.success and [role for role, _ in asked] == roles.split()
    assert asked[2][1] == "which?" and asked[-1][1] == f"find blue\n{FOUND}"


def test_joint_agents_do_not_see_each_others_parts():
    roles = {"a": {}, "b": {}}
    episode, asked = perform(AGENTS["jointly"], LOOKUP, "search", "blue", "answer", "two", roles=roles)
    assert episode.success and actions(episode) == ["search blue", "answer two"]
    assert [text for _, text in asked[1:]] == [
        "find blue",
        "find blue\nsearch\nsee two",
        "find blue\nblue\nsee two",
    ]
    with pytest.raises(SaltusError, match="has no 2 parts"):
        perform(AGENTS["jointly"], LOOKUP, roles=roles, gap="+")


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


def test_the_expert_is_there_only_in_training_and_only_so_often():
    agent = AGENTS["consulting"]
    episode, asked = perform(agent, LOOKUP, "ask", "search blue", "answer two", given={CHANCE: 1.0})
    assert asked[1][1] == "find blue\nask\nExpert: search blue"
    assert [step.signals["asked"] for step in episode.steps] == [1, 0]
    assert perform(agent, LOOKUP, "ask", "answer one", given={CHANCE: 0.0})[1][1][1].endswith(REFUSAL)
    for lines, given in [(["ask"], {}), (["ask", "search red", "ask"], {CHANCE: 1.0})]:
        with pytest.raises(AssertionError, match="'policy', 'ask'"):  # It is not among the choices.
            perform(agent, LOOKUP, *lines, given=given, requests=1)


def test_the_actor_moves_and_the_adviser_does_not():
    episode, asked = perform(AGENTS["advised"], Echo, "be bold", "run left")
    assert actions(episode) == ["run left"] and asked == [
        ("adviser", "see black"),
        ("actor", "see black\nbe bold"),
    ]
