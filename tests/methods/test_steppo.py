"""StepPO, as it ships."""

import numpy as np
import pytest
from support.critics import valued
from support.losses import worked
from support.shipped import shipped


def test_a_step_has_one_value_and_one_narrowly_clipped_ratio():
    recipe = shipped("steppo")
    [credit] = recipe.credit.estimator([valued((0.0, [1, 9]), (2.0, [5, 9]))]).credits
    assert credit.token_advantages is None
    assert np.concatenate(credit.value_targets) == pytest.approx([0.99 * 2, 2])
    # The first step's ratio is 1.001, which is clipped. The second's is 1, and its tokens share a half.
    loss, gradients = worked(recipe.objective.build(), [[[0.001], [0.3, -0.3, 0]]])
    assert loss == pytest.approx(-(1.0004 + 1) / 2) and gradients == pytest.approx(
        [0, -1 / 6, -1 / 6, -1 / 6]
    )
