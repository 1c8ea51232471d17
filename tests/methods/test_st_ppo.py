"""ST-PPO, as it ships."""

import math

import pytest
from support.losses import (
    worked,
)
from support.shipped import shipped


def test_the_step_shrinks_by_the_norm_of_the_gradient_that_clipping_removed():
    # The first turn's ratio is 2, and is clipped. Each of its tokens loses a gradient of 4 * 2 / 4.
    _, gradients = worked(shipped("st_ppo").objective.build(), [[[math.log(4), 0], [0.5, -0.5]]], [4])
    assert gradients == pytest.approx([0, 0, -1 / math.sqrt(8), -1 / math.sqrt(8)])
