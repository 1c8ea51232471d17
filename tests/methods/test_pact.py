"""PACT, as it ships."""

import numpy as np
import pytest
import torch
from support.games import calls_of
from support.losses import case, check, worked
from support.models import plain_scores
from support.selections import logprobs, played, text
from support.shipped import shipped

from saltus import Call, Episode, Step
from saltus.credit import Credit
from saltus.methods.pact import selection


def test_imitation_of_actions_fades_and_that_of_reasoning_does_not():
    recipe = shipped("pact")
    fields = {"demonstrated": torch.ones(2).bool(), "signals": {"reasoning": torch.tensor([1.0, 0.0])}}
    _, gradients = worked(recipe.objective.build(), [[[0, 0]]], [0], progress=0.75, **fields)
    assert gradients == pytest.approx([-0.5 / 2, -0.5 * 0.25 / 2]) and recipe.select.name == "traced"


def test_fading_imitation_keeps_reasoning_and_leaves_the_policys_own_tokens_alone():
    call = Call((5, 6), (7, 8, 9), "ddd", signals={"reasoning": (1, 0, 0)})
    shown = (Episode("task", (Step("", "", calls=(call,)),)), Credit(np.zeros(1)))
    a, b, c = plain_scores(case()[0], [call])[0]
    check("fading_imitation", {}, -(a + 0.25 * (b + c)) / 3, 0.75, [*case()[1], shown])


def test_traced_has_the_trace_on_both_sides_of_the_ratio():
    episodes, means = played(tasks=1)
    assert selection.traced(episodes, means, anchored=1)[:-1] == episodes
    *told, expert = selection.traced(episodes, means, anchored=0)
    assert expert.success and "An expert" not in text(means, calls_of(expert)[0].prompt)
    for call, before in zip(calls_of(*told), calls_of(*episodes), strict=True):
        assert call.reply == before.reply and "\n".join(s.action for s in expert.steps) in text(
            means, call.prompt
        )
        assert [call.logprobs[index] for index in call.scored] == pytest.approx(
            logprobs(means, call), abs=1e-4
        )
