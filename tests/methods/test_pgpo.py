"""PGPO, as it ships."""

import itertools
import math

import numpy as np
import pytest
from support.losses import (
    REWARDS,
    check,
    mean,
    softplus,
    turns_of,
    worked,
)
from support.shipped import shipped
from torch.nn.functional import logsigmoid


def test_the_better_turn_is_preferred_even_without_an_advantage():
    loss, _ = worked(shipped("pgpo").objective.build(), [[[-0.4], [0.6]]], [0], rewards=[1.0, 0.0])
    weight = (2 - 1) * (1 / math.log(2) - 1 / math.log(3))
    assert loss == pytest.approx(0.1 * weight * softplus(0.05))


@pytest.mark.parametrize(("settings", "sign"), [({}, 1), ({"pairs": 1}, 1), ({"by": "gain"}, -1)], ids=str)
def test_turn_ranking(settings, sign):
    losses = []
    for i in range(3):  # The last episode decides in one turn only.
        rewards = [sign * reward for reward in REWARDS[i]]
        psi = [0.05 * sum(t.now - t.reference for t in turn) for turn in turns_of(i)]
        discount = [1 / math.log(1 + sum(other >= score for other in psi)) for score in psi]
        pairs = sorted(
            (rewards[w] - rewards[v], w, v) for w, v in itertools.permutations(range(len(rewards)), 2)
        )
        for gap, w, v in pairs[-settings.get("pairs", 6) :]:
            weight = np.clip(abs((2 ** rewards[w] - 2 ** rewards[v]) * (discount[w] - discount[v])), 0.01, 5)
            losses += [-float(weight) * logsigmoid(psi[w] - psi[v])] if gap > 0 else []
    check("turn_ranking", settings, mean(losses))
