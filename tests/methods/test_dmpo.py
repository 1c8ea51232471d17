"""DMPO, as it ships."""

from dataclasses import replace

import pytest
from support.games import calls_of
from support.losses import softplus, worked
from support.selections import made, pairs_in, played, summary
from support.shipped import shipped

from saltus.methods.dmpo import selection
from saltus.methods.dmpo.turn_weights import discounted


def test_early_turns_weigh_most():
    recipe = shipped("dmpo")
    loss, _ = worked(recipe.objective.build(), [[[0.1], [0.2], [0.4]], [[-0.2]]])
    assert loss == pytest.approx(softplus(-0.1 * (0.1 + 0.5434 * 0.2 + 0.2237 * 0.4 + 0.2)), abs=1e-5)
    assert (recipe.source.name, recipe.select.name) == ("stored", "against_expert")


def test_the_weights_with_and_without_a_discount():
    assert discounted(3, 0.7) == pytest.approx([1, 0.5434, 0.2237], abs=1e-4)
    assert discounted(3, 1) == pytest.approx([1, 2 / 3, 1 / 3])


def test_the_expert_is_chosen_over_each_episode_that_earned_less():
    episodes, means = played()
    pairs = pairs_in(selection.against_expert(episodes, means))
    assert [rejected.steps for _, rejected, _ in pairs] == [
        episode.steps for episode in episodes if not episode.success
    ]
    for expert, episode, gap in pairs:
        assert expert.success and gap == 1 and calls_of(expert)[0].prompt == calls_of(episode)[0].prompt
    logged = selection.against_expert(made("t", ("a", 0), ("b", 3), ("c", 1)), replace(means, logged=True))
    assert summary(logged) == [("b", "a", 3), ("b", "c", 2)]
