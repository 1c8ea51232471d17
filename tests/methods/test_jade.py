"""JADE's planner chooses who works, and a malformed reply costs only its author."""

from functools import partial

import pytest
from support.role_runs import has_outcome_credit, one_update, roles_in, team_episode, token_advantages
from support.roles import Lookup, perform
from support.shipped import shipped

LOOKUP = partial(Lookup, turns=9)
FOUND = "search blue: see two"


def test_the_planners_workflow_decides_who_works():
    lines = ["rewrite search select", "which?", "search red", "drop", "search", "search blue", "answer"]
    episode, asked = perform(shipped("jade").agent, LOOKUP, *lines, "answer two")
    roles = "planner rewriter searcher selector planner searcher planner answerer"
    assert episode.success and [role for role, _ in asked] == roles.split()
    assert asked[2][1] == "which?" and asked[-1][1] == f"find blue\n{FOUND}"


def test_of_two_wins_the_cheaper_is_preferred_and_an_invalid_search_costs_the_searcher():
    group = [
        team_episode(1.0, "planner answerer"),
        team_episode(1.0, "planner searcher!", "planner answerer"),
    ]
    # After their calls, the rewards are 0.96 and 0.92. GRPO would give every token 0.
    high, low = 0.5**0.5, -(0.5**0.5)
    assert token_advantages(shipped("jade"), group) == pytest.approx(
        [high, high, low, low - 0.5, low, low], abs=1e-4
    )


def test_jade_trains_every_role_in_one_model(tmp_path):
    groups = one_update("jade", tmp_path)
    assert list(roles_in(*groups).values()) == [(None, True)] * 5 and not has_outcome_credit(groups)
