"""Supervised fine-tuning, as it ships."""

from support.losses import worked
from support.selections import made
from support.shipped import shipped


def test_every_token_is_imitated_whatever_the_reward():
    recipe = shipped("sft")
    credits = recipe.credit.estimator(made("t", ("a", 0), ("b", 5))).credits
    _, gradients = worked(recipe.objective.build(), [[[0.9]], [[0]]], [c.advantages[0] for c in credits])
    assert gradients == [-0.5, -0.5] and (recipe.source.name, recipe.source["player"]) == ("stored", "expert")
