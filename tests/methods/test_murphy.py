"""MURPHY: its forks and advantages, worked out by hand."""

import numpy as np
import pytest
from support.trees import assert_advantages, credit, follow, grown, root, rule_of, turn

from saltus import SaltusError


def test_as_it_ships_a_failed_attempt_gets_one_more_child():
    _, rounds = follow(rule_of("murphy"), [root("", 2), root("", 1, 1)], 8)
    assert rounds[1:] == [[(0, 1, 0, 0)]]


def test_murphy_expands_the_most_promising_failures():
    def scored(*scores):
        return root("", [turn(0.0, signals={"score": score}) for score in scores])

    fresh = [scored(0, 0), scored(1), scored(0.5, 0)]
    _, rounds = follow(rule_of("murphy"), fresh, 6, width=3, score="score")
    assert rounds[1:] == [[(2, 1, 0, 0), (2, 1, 0, 0), (0, 1, 0, 0)]]
    with pytest.raises(SaltusError, match="no such signal"):
        follow(rule_of("murphy"), fresh, 6, score="scor")


def test_murphy_goes_on_past_a_turn_without_a_decision():
    _, rounds = follow(rule_of("murphy"), [root("", [turn(0.0), turn(), turn(0.0)])], 2, width=2)
    assert rounds[1:] == [[(0, 2, 0, 0)]]


def test_murphy_credits_an_attempt_with_its_best_child():
    a = root("a", 2, 0)
    group = [a, grown("b", a, 1, 1, 1), root("c", 2, 0), root("d", 1, 1)]
    z, third = 0.5**0.5, 3**-0.5
    assert_advantages(group, "murphy", [[third, -z], [third, z], [-2 * third, 0], [third]])
    worth = np.array([0.9 * 0.5 / 2, 0, 1])
    first = (worth - worth.mean()) / worth.std(ddof=1)
    assert_advantages(
        group, "murphy", [[first[0], -z], [first[0], z], [first[1], 0], [first[2]]], backup="mean"
    )
    assert credit(group, "murphy", backup="mean", gamma=0)[0].advantages[0] == pytest.approx(-third, abs=1e-4)


def test_murphy_can_go_by_a_signal():
    group = [root(name, [turn(0.0, signals={"score": score})]) for name, score in (("a", 0.5), ("b", 0))]
    assert_advantages(group, "murphy", [[0.5**0.5], [-(0.5**0.5)]], score="score")
