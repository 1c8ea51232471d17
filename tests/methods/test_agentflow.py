"""AgentFlow plays through five roles, and trains only the planner."""

from functools import partial

import pytest
from support.games import Talk
from support.role_runs import (
    has_outcome_credit,
    one_update,
    roles_in,
)
from support.roles import Lookup, perform
from support.shipped import shipped

from saltus import SaltusError, logs

LOOKUP = partial(Lookup, turns=9)
FOUND = "search blue: see two"


def test_agentflow_plays_the_executors_command_and_stops_when_verified():
    lines = ["a colour", "try it", "search red", "continue", "other", "search blue", "stop", "answer two"]
    episode, asked = perform(shipped("agentflow", {"agent.free_text": True}).agent, LOOKUP, *lines)
    assert episode.success and [step.action for step in episode.steps] == [
        "search red",
        "search blue",
        "answer two",
    ]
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
        perform(shipped("agentflow", {"agent.turns": 1}).agent, partial(Talk, choices=["a"]), *"aaa")


def test_only_the_planner_trains_as_it_ships():
    roles = shipped("agentflow").rollout.roles
    assert [name for name, role in roles.items() if role.trained] == ["planner"]
    assert {role.adapter for role in roles.values() if not role.trained} == {"modules"}


def test_agentflow_gives_the_outcome_to_each_of_the_planners_turns_alone(tmp_path):
    groups = one_update("agentflow", tmp_path)
    frozen = dict.fromkeys(("analyst", "executor", "verifier", "generator"), ("modules", False))
    assert roles_in(*groups) == {"planner": (None, True), **frozen} and has_outcome_credit(groups)
    taught = roles_in(logs.read(tmp_path / "episodes/update-000001.jsonl"))
    assert [role for role, (_, trained) in taught.items() if not trained] == ["analyst"]
