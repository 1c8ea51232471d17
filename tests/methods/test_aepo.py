"""AEPO: its budget, its damping and its loss, worked out by hand."""

import math

import pytest
from support.trees import follow, gradient, root, rule_of, turn


def test_aepo_splits_its_budget_and_tires_of_forking():
    flat = root("", [turn(1.0)] * 4)
    tree, rounds = follow(rule_of("aepo"), [flat] * 17, 16, luck=0.99)
    assert list(map(len, rounds[:2])) == [1, 9] and len(tree.discarded) == 1
    # 16 * sigmoid(0.5 * (5 - 3)) is 11.7.
    _, rounds = follow(rule_of("aepo"), [root("", [turn(5.0), turn(1.0)])] * 17, 16, luck=0.99)
    assert len(rounds[1]) == 12
    # The chance is 0.5, then 1 - 0.5 / 0.95 = 0.474, and after a round without a fork 0.5 again.
    _, rounds = follow(rule_of("aepo"), [flat], 3, luck=0.48, probe=False)
    assert rounds[1:] == [[(0, 1, 0, 0)], [(0, 3, 0, 0)]]
    _, rounds = follow(rule_of("aepo"), [flat], 3, luck=0.48, probe=False, penalty=0)
    assert rounds[1:] == [[(0, 1, 0, 0)], [(0, 2, 0, 0)]]


def test_aepo_scales_by_entropy_and_keeps_a_gradient_past_the_clip():
    actual = gradient("aepo", [0.0, math.log(2), math.log(0.5)], [1.0, 1.0, -1.0], [3.0, 1.0, 2.0])
    assert actual == pytest.approx([-1.2, -0.8 * 1.2, 0])
