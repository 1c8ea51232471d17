"""CISPO, as it ships."""

import math

import pytest
from support.losses import (
    worked,
)
from support.shipped import shipped


def test_a_clipped_token_keeps_its_gradient_and_there_is_no_lower_bound():
    _, gradients = worked(shipped("cispo").objective.build(), [[[math.log(2)]], [[math.log(0.5)]]], [1, -1])
    assert gradients == pytest.approx([-1.2 / 2, 0.5 / 2])  # PPO's clip would give 0 and 0.
