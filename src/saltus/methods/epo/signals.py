"""The running mean of the entropy at each turn, around which EPO's corridor lies."""

from collections import defaultdict
from statistics import fmean

import torch

from saltus.records import Episode
from saltus.rollout.played import calls_of
from saltus.signals import Means


def usual_entropy(episodes: list[Episode], means: Means) -> list[list[float]]:
    """Each step gets the mean token entropy at its turn number, averaged over the updates so far."""
    with torch.no_grad():
        entropies = means.arena.engine.score(calls_of(*episodes), entropy=True).entropies
    assert entropies is not None
    remaining, by_turn = iter(entropies.tolist()), defaultdict[str, list[float]](list)
    for episode in episodes:
        for turn, step in enumerate(episode.steps):
            by_turn[str(turn)] += [next(remaining) for call in step.calls for _ in call.scored]
    history = means.memory.setdefault("entropies", {})
    for key, values in by_turn.items():
        if values:
            total, count = history.get(key, (0.0, 0))
            history[key] = [total + fmean(values), count + 1]
    running_means = {int(key): total / count for key, (total, count) in history.items()}
    return [[running_means.get(turn, 0.0) for turn in range(len(episode.steps))] for episode in episodes]
