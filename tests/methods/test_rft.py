"""Rejection sampling fine-tuning, as it ships."""

from support.losses import worked
from support.selections import made, no_model, played, said
from support.shipped import shipped

from saltus.methods.rft import selection


def test_the_policys_successes_are_imitated_and_no_expert_is_needed():
    recipe = shipped("rft")
    kept = recipe.select(made("t", ("a", 0), ("b", 1), ("c", 1)), no_model())
    advantages = [credit.advantages[0] for credit in recipe.credit.estimator(kept).credits]
    assert sorted(said(*kept)) == ["b", "c"]
    assert worked(recipe.objective.build(), [[[0.9]], [[0]]], advantages)[1] == [-0.5, -0.5]
    assert (recipe.source.name, recipe.source["player"]) == ("stored", "policy") and not recipe.source.needs


def test_successes_are_distinct_and_the_shortest_come_first():
    means = played(tasks=0)[1]
    episodes = made("t", ("abc", 1), ("a", 0), ("ab", 1), ("ab", 1), ("x", None)) + made("u", ("ab", 1))
    assert said(*selection.successes(episodes, means)) == ["ab", "abc", "ab"]
    assert said(*selection.successes(episodes, means, most=1)) == ["ab", "ab"]
