"""iREPO, as it ships."""

import math

import numpy as np
import pytest
from support.losses import (
    worked,
)
from support.selections import made, no_model, played, summary
from support.shipped import shipped

from saltus.methods.irepo import selection


def test_the_log_ratio_is_regressed_on_the_log_odds_of_the_votes():
    recipe = shipped("irepo")
    [(chosen, rejected, gap)] = summary(recipe.select(made("t", ("a", 0), ("b", 1)), no_model()))
    assert (chosen, rejected, gap) == ("b", "a", pytest.approx(math.log(6.5 / 0.5)))
    loss, _ = worked(recipe.objective.build(), [[[0.8]], [[-0.2]]], gap=gap)
    assert loss == pytest.approx((0.1 - math.log(13)) ** 2)


def test_zermelos_fit_expects_as_many_wins_as_there_were():
    votes = np.array([[0, 7, 9], [2, 0, 5], [0, 4, 0.0]])
    strengths, counts = selection.fit_strengths(votes), votes + 0.5 - 0.5 * np.eye(3)
    expected = ((counts + counts.T) * strengths[:, None] / (strengths[:, None] + strengths)).sum(1)
    assert expected == pytest.approx(counts.sum(1))


def test_votes_are_cast_in_both_orders():
    def judge(form, questions):  # On two criteria it likes z, and on the third whichever comes first.
        liked = "A" if "Step 1: z" in form.partition("Attempt B")[0] else "B"
        return [[liked], [liked], ["A"]]

    means, episodes = played(judge=judge, tasks=0)[1], made("t", ("a", 1), ("z", 0))
    assert summary(selection.voted(episodes, means)) == [("z", "a", pytest.approx(math.log(5.5 / 1.5)))]
    assert summary(selection.voted(episodes, means, "reward")) == [("a", "z", pytest.approx(math.log(13)))]


def test_the_criteria_can_be_set():
    asked = []
    means = played(judge=lambda form, questions: asked.extend(questions) or [["A"]], tasks=0)[1]
    selection.voted(made("t", ("a", 1), ("z", 0)), means, criteria=("is kinder",))
    assert {question.label for question in asked} == {"Which is kinder"}
