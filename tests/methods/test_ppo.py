"""PPO, as it ships."""

import math

import pytest
from support.critics import valued
from support.losses import (
    worked,
)
from support.shipped import shipped


def test_the_dual_clip_caps_the_loss_of_a_bad_token_that_became_likely():
    ratios = [[[math.log(4), math.log(2)]]]
    assert worked(shipped("ppo").objective.build(), ratios, [-1]) == (
        pytest.approx(2.5),
        pytest.approx([0, 1]),
    )
    assert worked(shipped("gae").objective.build(), ratios, [-1])[0] == pytest.approx(3)


def test_a_final_reward_reaches_the_first_token_of_a_long_reply():
    recipe = shipped("ppo")
    [credit] = recipe.credit.estimator([valued((1.0, [0] * 300))]).credits
    assert credit.value_targets[0][0] == pytest.approx(1) and recipe.train.minibatches == 2
