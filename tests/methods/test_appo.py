"""APPO: its forks, advantages and loss, worked out by hand."""

import math

import numpy as np
import pytest
from support.trees import credit, follow, gradient, grown, root, rule_of, turn


def test_appo_keeps_the_unsure_token_and_skips_spaces():
    one = root("", [turn(0.0, 9.0, 3.0, reply=(2, 0, 2)), turn(0.0)])  # Z is 1.63 at the space, then 0.
    other = root("", [turn(0.1), turn(0.2, 0.1)])  # 1.41, for all its low entropy.
    _, rounds = follow(rule_of("appo"), [one, other], 4)
    assert rounds[1] == [(1, 1, 0, 1), (0, 0, 0, 3)]


def test_appo_gives_a_token_the_mean_of_the_branches_that_kept_it():
    a = root("a", [turn(0.0, 0.0, 0.0), turn(0.0, 0.0)], 1)
    group = [a, root("z", 1), grown("b", a, 0, 1, 0, token=1), grown("c", a, 1, 1, 1, token=1)]
    first, other, *branches = credit(group, "appo")
    assert np.concatenate(first.token_advantages) == pytest.approx([1, 2, 2, 2, 1], abs=1e-4)
    assert other.advantages == pytest.approx([-1], abs=1e-4) and not any(b.advantages.any() for b in branches)


def test_appo_scales_by_the_future_and_drops_runaway_episodes():
    changes, advantages = [0.0, 0.1, 0.0, 2.0, 2.0, 0.0], [1.0, 1.0, 1.0, -1.0, -1.0, -1.0]
    actual = gradient("appo", changes, advantages, episodes=[0, 0, 1, 2, 2, 2])
    first, second = 1 + math.exp(0.1 * 2 ** (-1 / 64)), (1 + math.exp(0.1)) * math.exp(0.1)
    assert actual == pytest.approx([-first, -second, -2, 0, 0, 0])
