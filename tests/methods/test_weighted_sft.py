"""Advantage-weighted fine-tuning, as it ships."""

import pytest
from support.losses import worked
from support.selections import made
from support.shipped import shipped


def test_only_the_step_that_helped_is_imitated_and_no_expert_is_needed():
    recipe = shipped("weighted_sft")
    good, bad = (c.advantages[0] for c in recipe.credit.estimator(made("t", ("a", 1), ("b", 0))).credits)
    _, gradients = worked(recipe.objective.build(), [[[0.9]], [[0]]], [good, bad])
    assert bad < 0 < good and gradients == pytest.approx([-good / 2, 0])
    assert (recipe.source.name, recipe.source["player"]) == ("stored", "policy") and not recipe.source.needs
