"""Turn-PPO, as it ships."""

import numpy as np
import pytest
from support.critics import valued
from support.losses import worked
from support.shipped import shipped


def test_advantages_and_ratios_are_by_turn():
    recipe = shipped("turn_ppo")
    [credit] = recipe.credit.estimator([valued((0.0, [1, 9]), (2.0, [5, 9]))]).credits
    # The TD errors are 0.99 * 5 - 1 and 2 - 5.
    assert np.concatenate(credit.value_targets) == pytest.approx([1 + 3.95 - 0.99 * 0.9 * 3, 2])
    # By token, the first would be clipped.
    assert worked(recipe.objective.build(), [[[0.5, -0.5]]])[1] == pytest.approx([-0.5, -0.5])
