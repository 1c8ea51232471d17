"""PIVOT, as it ships."""

import math
from dataclasses import replace

import pytest
import torch
from support.games import calls_of
from support.losses import (
    check,
    tokens_of,
    worked,
)
from support.selections import logprobs, played
from support.shipped import shipped

from saltus.methods.pivot.signals import hindsight


def test_only_failed_episodes_are_distilled_and_they_need_no_advantage():
    recipe = shipped("pivot")
    signals = {"hindsight": torch.tensor([-0.8, math.nan])}
    _, gradients = worked(recipe.objective.build(), [[[0]], [[0]]], [0, 0], signals=signals)
    assert gradients == pytest.approx([-0.01 / (1 + math.exp(-1)) / 2, 0]) and "hindsight" in recipe.signals


def test_distil():
    leads = [t.hindsight - t.now for t in tokens_of(1) + tokens_of(3)]
    check("distil", {}, sum(lead / (1 + math.exp(-5 * lead.item())) for lead in leads) / len(tokens_of()))


def test_hindsight_rescores_only_failures_with_the_verdict_in_view():
    episodes, means = played(judge=lambda form, questions: [["1"], ["wrong move"]])
    assert {episode.success for episode in episodes} == {True, False}
    template = means.arena.engine.template
    for episode, [first, *_] in zip(episodes, hindsight(episodes, means), strict=True):
        call, seen = (
            calls_of(episode)[0],
            [*(s.observation for s in episode.steps), episode.final_observation],
        )
        hint = f"An earlier try failed at step 1: wrong move. Around it was seen:\n{seen[0]}\n{seen[1]}\n\n"
        told = replace(call, prompt=call.prompt[:1] + template.encode(hint) + call.prompt[1:])
        wanted = [math.nan] * len(call.scored) if episode.success else logprobs(means, told).tolist()
        assert [first[index] for index in call.scored] == pytest.approx(wanted, abs=1e-4, nan_ok=True)
