"""The step signal of the method `epo`."""

from collections import defaultdict
from statistics import fmean

import torch

from saltus.records import Episode
from saltus.rollout.played import calls_of
from saltus.signals.stage import Means


def usual_entropy(episodes: list[Episode], means: Means) -> list[list[float]]:
    """For the step's turn, the mean entropy of a token, averaged over the updates so far."""
    with torch.no_grad():
        entropies = means.arena.engine.score(calls_of(*episodes), entropy=True).entropies
    assert entropies is not None
    turns = (
        k for e in episodes for k, step in enumerate(e.steps) for call in step.calls for _ in call.scored
    )
    now, history = defaultdict(list), means.memory.setdefault("entropies", {})
    for turn, value in zip(turns, entropies.tolist(), strict=True):
        now[str(turn)].append(value)
    for name, values in now.items():
        total, count = history.get(name, (0.0, 0))
        history[name] = [total + fmean(values), count + 1]
    usual = {int(name): total / count for name, (total, count) in history.items()}
    return [[usual.get(turn, 0.0) for turn in range(len(episode.steps))] for episode in episodes]
