"""Where `least_certain` forks, worked out by hand."""

from dataclasses import replace

import pytest
from support.sources import (
    quick_run,
)
from support.trees import follow, root, rule_of, turn

from saltus.credit.builtin_keys import SKIPPED
from saltus.credit.state_keys import load_keys
from saltus.methods.bellman_forks import forks


@pytest.mark.parametrize("luck", [0.0, 0.9])
def test_it_forks_where_the_value_is_least_certain(luck):
    def path(states, reward):
        return root("", [turn(0.0, state=state) for state in states], reward)

    # At M the outcomes differ; at N they agree, and S has twice the visits.
    fresh = [path("SM", 1), path("SM", 0), path("SN", 1), path("SN", 1)]
    assert follow(rule_of("bellman_forks"), fresh, 5, luck=luck)[1][1] == [(0, 1, 0, 0)]
    # With nothing earned, it is the state seen least, by the shortest way there.
    fresh = [path("SASAB", 0), path("SBAS", 0)]
    assert follow(rule_of("bellman_forks"), fresh, 3, luck=luck)[1][1] == [(1, 1, 0, 0)]


@pytest.mark.parametrize(("settings", "forked"), [({}, 4), ({"prior": 1e-3, "gamma": 1}, 0)])
def test_it_doubts_a_state_seen_once_only_by_its_prior(settings, forked):
    paths = [("SM", 1), ("SM", 0), ("SM", 1), ("SM", 0), ("SN", 1)]
    fresh = [root("", [turn(0.0, state=state) for state in states], reward) for states, reward in paths]
    assert follow(rule_of("bellman_forks"), fresh, 6, **settings)[1][1] == [(forked, 1, 0, 0)]


def test_it_sees_the_states_that_credit_sees():
    def rooms(group):
        """A state's first letter. Steps at X do not count."""
        return [
            replace(
                e, steps=tuple(SKIPPED if s.state == "X" else replace(s, state=s.state[0]) for s in e.steps)
            )
            for e in group
        ]

    def path(states, reward):
        return root("", [turn(0.0, state=state) for state in states.split()], reward)

    # Only to the key are M1 and M2 one state, at which the outcomes differ.
    fresh = [path("S X M1", 1), path("S X M2", 0), path("S N", 1), path("S N", 1), path("X", 1)]
    assert follow(rule_of("bellman_forks"), fresh, 6, keys=load_keys(rooms), rounds=1)[1][1] == [(0, 2, 0, 0)]
    assert follow(rule_of("bellman_forks"), fresh, 6, rounds=1)[1][1] != [(0, 2, 0, 0)]


def test_least_certain_is_given_the_recipes_keys(tmp_path, monkeypatch):
    seen, keyed = [], forks.keyed
    monkeypatch.setattr(forks, "keyed", lambda group, keys: seen.append(keys) or keyed(group, keys))
    quick_run(tmp_path, "bellman_forks", {"credit.keys": ["observation"]})
    assert seen and all(len(keys) == 1 for keys in seen)
