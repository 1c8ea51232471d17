"""GAE, as it ships. tests/train/test_critics.py has the critic's loss."""

import numpy as np
import pytest
from support.critics import valued
from support.shipped import shipped


def test_advantages_are_returns_less_the_critics_values_whitened_over_tokens():
    recipe = shipped("gae")
    [credit] = recipe.credit.estimator([valued((0.0, [1, 2]), (6.0, [3]))]).credits
    # The return is 6, so the advantages are 5, 4 and 3. GRPO would give a group of one nothing.
    assert np.concatenate(credit.token_advantages) == pytest.approx([1, 0, -1])
    assert np.concatenate(credit.value_targets).tolist() == [6, 6, 6]
    assert recipe.critic.name == "values" and recipe.critic.common.head_start == 3
