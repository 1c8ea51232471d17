"""REFUEL, as it ships."""

import pytest
import torch
from support.games import calls_of
from support.losses import worked
from support.selections import pairs_in, played
from support.shipped import shipped

from saltus.methods.refuel import selection


def test_the_change_since_sampling_is_regressed_on_the_gap_in_reward():
    recipe = shipped("refuel")
    unknown = torch.full((2,), torch.nan)
    loss, gradients = worked(
        recipe.objective.build(), [[[0.8]], [[-0.2]]], gap=0.25, reference_logprobs=unknown
    )
    assert loss == pytest.approx(0.75**2) and gradients == pytest.approx([1.5, -1.5])  # DPO would push on.
    assert recipe.select.name == "resampled"


@pytest.mark.parametrize("horizon", [None, 1])
def test_resampled_pairs_are_two_tries_at_one_turn_even_if_tied(horizon):
    episodes, means = played()
    pairs = pairs_in(selection.resampled(episodes, means, horizon))
    for chosen, rejected, gap in pairs:
        ours, theirs = calls_of(chosen, rejected)
        assert ours.prompt == theirs.prompt and ours.reply != theirs.reply and ours.logprobs
        assert gap == (chosen.reward - rejected.reward if horizon else chosen.success - rejected.success)
    assert {gap for *_, gap in pairs} == {0, 1}
