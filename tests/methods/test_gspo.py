"""GSPO, as it ships."""

import pytest
from support.losses import worked
from support.shipped import shipped


def test_an_episode_has_one_ratio_and_episodes_weigh_alike():
    loss, gradients = worked(shipped("gspo").objective.build(), [[[0.5], [-0.5]], [[0.001]]])
    assert loss == pytest.approx(-(1 + 1.0004) / 2) and gradients == pytest.approx([-0.25, -0.25, 0])
