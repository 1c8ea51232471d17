"""Scores replies by teacher forcing, and holds the general signals that have a number for each token."""

import itertools
from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor

from saltus.credit.contract import Floats
from saltus.engine import Engine
from saltus.errors import SaltusError
from saltus.records import Call, Episode
from saltus.rollout.played import calls_of
from saltus.signals.means import Means


def mean_logprobs(engine: Engine, replies: Sequence[Sequence[Call]]) -> Floats:
    """Give each list of calls the mean log-probability of its scored tokens, or 0 if it has none."""
    calls = list(itertools.chain(*replies))
    longest = max((len(call.prompt + call.reply) for call in calls), default=0)
    if longest > engine.context_length:
        raise SaltusError(f"{longest} tokens do not fit in the context; lower rollout.context_tokens")
    with torch.no_grad():
        logprobs = engine.score(calls).logprobs.cpu().numpy()
    counts = np.array([sum(len(call.scored) for call in reply) for reply in replies], dtype=np.intp)
    return np.bincount(np.arange(len(counts)).repeat(counts), logprobs, len(counts)) / np.maximum(counts, 1)


def offsets(episodes: list[Episode], means: Means) -> list[list[list[int]]]:
    """Each reply token gets the character offset at which it ends in its call's text."""
    ends = means.arena.engine.template.offsets
    return [[[end for call in step.calls for end in ends(call)] for step in e.steps] for e in episodes]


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
