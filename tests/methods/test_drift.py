import math
from dataclasses import replace

import numpy as np
import pytest
from support.credit_cases import advantages, close, flat, walk
from support.shipped import shipped

from saltus import Call
from saltus.credit import estimator


def test_it_imitates_the_last_turn_with_softmax_weights():
    recipe = shipped("drift")
    # The returns are 1 and 0.9, which differ by one temperature.
    weights = advantages([walk("S a", 1), walk("S a X b", 1)], recipe.credit.estimator)
    assert flat(weights) == close([2 * math.e / (math.e + 1)], [0, 2 / (math.e + 1)])
    assert (recipe.source.name, [term.name for term in recipe.objective.terms]) == ("stored", ["imitation"])


def test_drift_charges_for_invalid_and_repeated_actions():
    clean, repeating = walk("S a X b Y", 1), walk("S a X a Y", 2)
    invalid = replace(clean, steps=(replace(clean.steps[0], valid=False), clean.steps[1]))
    result = advantages(
        [clean, repeating, invalid], "drift", gamma=0.5, beta=1, invalid_cost=2, repeat_cost=3
    )
    # G is 0.5, 1 - 3 / 2 and 0.5 - 2.
    assert [math.log(values[-1] / result[0][-1]) for values in result] == close([0, -1, -2])


def test_an_episodes_weight_is_shared_among_its_tokens():
    def said(episode, valid=True):
        calls = (Call((1,), (2, 3, 4, 5), "ssss"),)
        return replace(
            episode, steps=tuple(replace(step, calls=calls, valid=valid) for step in episode.steps)
        )

    group = [said(walk("S a", 1)), said(walk("S a X b Y a", 1)), said(walk("S a X b", 0), valid=False)]
    tilted = np.exp(np.array([1, 0.81 - 0.5 / 3, -0.2]) / 0.5)
    a, b, c = 3 * tilted / tilted.sum()

    def by_token(**settings):
        credits = estimator("drift", beta=0.5, **settings)(group).credits
        return flat(credit.advantages * credit.weights for credit in credits)

    assert by_token() == pytest.approx([a / 4, 0, 0, b / 4, 0, c / 4])
    assert by_token(every_turn=True) == pytest.approx([a / 4, *[b / 12] * 3, *[c / 8] * 2])
    assert advantages([walk("S a", 0), walk("S b", 0)], "drift") == [[1], [1]]
    assert advantages([walk("S a", 1e4), walk("S b", 0)], "drift") == [[2], [0]]
