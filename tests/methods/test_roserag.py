"""RoseRAG, as it ships."""

import math

import pytest
from support.games import calls_of
from support.losses import (
    worked,
)
from support.selections import logprobs, made, played, said, summary
from support.shipped import shipped

from saltus.methods.roserag import selection


def test_the_loss_is_orpo_alone():
    recipe = shipped("roserag")
    loss, _ = worked(recipe.objective.build(), [[[1 + math.log(0.5)] * 2], [[1 + math.log(0.2)]]])
    assert loss == pytest.approx(math.log(2) + 0.1 * math.log(1 + 0.25))  # The odds are 1 and 0.25.
    assert recipe.select.name == "contrast" and not recipe.objective.build().needs("reference_logprobs")


def test_contrast_takes_the_least_likely_success_and_the_likeliest_failure():
    means = played(tasks=0)[1]
    episodes = made("t", *zip(["a", "bc", "d", "ef", "g", "h"], [1, 1, 1, 0, 0, 0], strict=True))
    mean = {said(episode)[0]: logprobs(means, *calls_of(episode)).mean() for episode in episodes}
    wanted = (min(["a", "bc", "d"], key=mean.get), max(["ef", "g", "h"], key=mean.get), 1)
    assert summary(selection.contrast(episodes + made("u", ("a", 1), ("b", None)), means)) == [wanted]
