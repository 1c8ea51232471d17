"""EPO, as it ships."""

import math

import numpy as np
import pytest
import torch
from support.games import calls_of
from support.losses import (
    check,
    tokens_of,
    worked,
)
from support.selections import played
from support.shipped import shipped

from saltus.methods.epo.signals import usual_entropy


def test_entropy_earns_a_bonus_inside_the_corridor_and_is_pushed_down_above_it():
    objective = shipped("epo").objective.build()

    def loss(entropy):
        fields = {"entropies": torch.tensor([entropy]), "signals": {"usual_entropy": torch.ones(1)}}
        return worked(objective, [[[0]]], [0], **fields)[0]

    assert [loss(0.5), loss(1.0), loss(1.2), loss(2.2)] == pytest.approx(
        [1e-4, -1e-3, -1.2e-3, -2e-4], abs=1e-8
    )


@pytest.mark.parametrize(
    ("epoch", "weight"), [(30, 1 - 0.2 * (1 - math.exp(-2 * 30 / 75))), (120, 0.8 * math.exp(-3 * 45 / 75))]
)
def test_the_corridor_has_a_gradient_on_both_sides_and_none_without_a_history(epoch, weight):
    above = [t.entropy - 1.1 * t.usual for t in tokens_of() if t.entropy > 1.1 * t.usual]
    below = [0.9 * t.usual - t.entropy for t in tokens_of() if t.entropy < 0.9 * t.usual]
    assert above and below
    check("corridor", {"low": 0.9, "high": 1.1}, weight * sum(above + below) / len(tokens_of()), epoch / 150)


def test_usual_entropy_is_a_mean_over_updates_for_each_turn():
    episodes, means = played(size=1)
    with torch.no_grad():
        now = [
            float(means.arena.engine.score(calls_of(e)[:1], entropy=True).entropies.mean()) for e in episodes
        ]
    actual = [usual_entropy([episode], means)[0][0] for episode in episodes]
    assert actual == pytest.approx(np.cumsum(now) / [1, 2, 3], abs=1e-4)
