"""The signals that come from the stage's critic."""

import itertools
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from saltus.declarations import declare
from saltus.records import Call, Episode
from saltus.rollout.played import calls_of
from saltus.signals.stage import Means

ByToken = list[list[list[float]]]
"""Numbers are nested by episode, by step, and by token of the step's replies."""


def by_token(episodes: Sequence[Episode], score: Callable[[list[Call]], Tensor]) -> ByToken:
    """Nest the numbers that `score` gives the scored tokens of all calls. Masked tokens get 0."""
    with torch.no_grad():
        scores = iter(score(calls_of(*episodes)).tolist())

    def padded(call: Call) -> list[float]:
        values = dict(zip(call.scored, scores, strict=False))
        return [values.get(t, 0.0) for t in range(len(call.reply))]

    return [[[*itertools.chain(*map(padded, step.calls))] for step in episode.steps] for episode in episodes]


def rescored(episodes: list[Episode], means: Means) -> ByToken:
    """Each token gets the trainer's log-probability before the update. A sampler's may differ from it."""
    return by_token(episodes, lambda calls: means.arena.engine.score(calls).logprobs)


@declare(needs=["value"])
def value(episodes: list[Episode], means: Means) -> Sequence[Sequence[object]]:
    """Each token gets the critic's value of the state before it."""
    return means.critic.score(episodes)


@declare(needs=["lead"])
def lead(episodes: list[Episode], means: Means) -> Sequence[Sequence[object]]:
    """Each step gets the critic's estimate of its action's advantage, such as Q(s, a) - V(s)."""
    return means.critic.score(episodes)
