"""Reverse preference optimisation, as it ships."""

import pytest
from support.games import calls_of
from support.losses import softplus, worked
from support.selections import pairs_in, played, text
from support.shipped import shipped

from saltus import SaltusError
from saltus.methods.reverse_po import selection


def test_the_margin_grows_with_the_constraints_on_which_a_pair_differs():
    recipe = shipped("reverse_po")
    assert worked(recipe.objective.build(), [[[0.8]], [[-0.2]]], gap=3)[0] == pytest.approx(
        softplus(0.15 - 0.1)
    )
    assert recipe.select.name == "reversed_constraints"


def test_reversed_constraints_make_the_chosen_reply_perfect():
    episodes, means = played("rules")
    for chosen, rejected, gap in pairs_in(selection.reversed_constraints(episodes, means)):
        ours, theirs = calls_of(chosen, rejected)
        prompt = text(means, ours.prompt)
        broken = [sum(f"Call it {word}." not in prompt for word in c.text.split()) for c in (ours, theirs)]
        assert ours.prompt == theirs.prompt and broken == [0, gap] and gap
    with pytest.raises(SaltusError, match="needs signals like kept"):
        selection.reversed_constraints(played()[0], means)
