"""DPO, as it ships."""

import math

import pytest
from support.losses import softplus, worked
from support.selections import made, played, summary
from support.shipped import shipped

from saltus import SaltusError


def test_the_loss_is_that_of_the_summed_log_ratios():
    loss, gradients = worked(shipped("dpo").objective.build(), [[[0.5], [0.3]], [[-0.2]]])
    slope = 0.1 / (1 + math.exp(0.1))
    assert loss == pytest.approx(softplus(-0.1)) and gradients == pytest.approx([-slope, -slope, slope])


@pytest.mark.parametrize("turns", ["equl", "os:system"])
def test_only_a_registered_weighting_of_turns_is_taken(turns):
    with pytest.raises(SaltusError, match=r"unknown objective\.preference\.turns"):
        shipped("dpo", {"objective.preference.turns": turns})


def test_best_and_worst_work_inwards_and_skip_ties():
    means = played(tasks=0)[1]
    episodes = made("t", ("a", 1), ("b", 5), ("c", 0), ("d", 3), ("e", None)) + made("u", ("a", 1), ("b", 1))
    assert summary(shipped("dpo").select(episodes, means)) == [("b", "c", 5), ("d", "a", 2)]
