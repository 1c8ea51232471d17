"""AT2PO: its forks and advantages, worked out by hand."""

import math

from support.trees import assert_advantages, follow, grown, root, rule_of, turn


def test_at2po_draws_surprising_turns_again_but_no_leaf():
    one = root("", [turn(0.0, surprise=s) for s in (0.52, 0.5, 9)])
    other = root("", [turn(0.0, surprise=s) for s in (0.1, 0.48, 9)])
    # Scores: 0.47, 0.5, 0.05, 0.48. The first branch's own turn has 1 - 0.05, and is then the best.
    _, rounds = follow(rule_of("at2po"), [one, other], 5)
    assert rounds[1:] == [[(0, 1, 0, 0), (1, 1, 0, 0)], [(0, 1, 0, 0)]]
    _, rounds = follow(rule_of("at2po"), [root("", 1)] * 3, 3, roots=2, rounds=1)
    assert rounds[1:] == [[None]]


def test_at2po_without_its_penalty_goes_by_surprise_alone():
    one, other = (root("", [turn(0.0, surprise=s) for s in row]) for row in [(0.52, 0.5, 9), (0.1, 0.48, 9)])
    assert follow(rule_of("at2po"), [one, other], 3, penalty=0)[1][1] == [(0, 0, 0, 0)]


def test_at2po_backs_values_up_by_the_softmax_of_surprise():
    a = root("a", [turn(0.0), turn(0.0, surprise=math.log(3))], 1)
    group = [a, grown("b", a, 1, [turn(0.0, surprise=0.0)], 0)]
    assert_advantages(group, "at2po", [[0.75 - 0.25, 1], [0.5, -1]])
