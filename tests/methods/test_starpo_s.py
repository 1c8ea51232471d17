"""StarPO-S, as it ships."""

import math

import numpy as np
import pytest
from support.critics import valued
from support.losses import (
    worked,
)
from support.selections import made, no_model, played
from support.shipped import shipped

from saltus.methods.starpo_s import selection


def test_a_quarter_of_the_groups_train_with_advantages_on_two_levels():
    recipe = shipped("starpo_s")
    episodes = [e for top in (1, 4, 0, 2) for e in made(str(top), ("a", 0), ("b", top))]
    assert [episode.task_id for episode in recipe.select(episodes, no_model())] == ["4", "4"]
    [credit] = recipe.credit.estimator([valued((0.0, [1, 2]), (2.0, [3]))]).credits
    assert np.concatenate(credit.value_targets) == pytest.approx([0.95 * 2, 0.95 * 2, 2])
    assert worked(recipe.objective.build(), [[[math.log(1.5)]]])[0] == pytest.approx(-1.28)


def test_varied_keeps_the_groups_that_deviate_most():
    means = played(tasks=0)[1]
    episodes = [episode for top in (1, 4, 0, 2) for episode in made(str(top), ("a", 0), ("b", top))]
    assert [episode.task_id for episode in selection.varied(episodes, means, 0.5)] == ["4", "4", "2", "2"]
    assert [episode.task_id for episode in selection.varied(episodes, means, 0.01)] == ["4", "4"]
