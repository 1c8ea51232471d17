"""CBPO's advantages: more credit at the forks where outcomes differ."""

from collections import defaultdict
from statistics import fmean, pstdev
from typing import Any

import numpy as np

from saltus.credit import steps
from saltus.credit.calling import by_group
from saltus.credit.contract import Context, Credit, Positive, Weight, method
from saltus.credit.episode_level import grpo
from saltus.credit.normalisation import EPSILON
from saltus.credit.tree import credit_by_segment
from saltus.errors import SaltusError
from saltus.records import Episode, Place


def _check_signs(eta: float, phi: float, **others: Any) -> None:
    if eta >= phi:
        raise SaltusError("cbpo needs eta below phi, or an advantage could change its sign")


@method(source="paper", reference="arXiv:2608.24300", check=_check_signs)
def cbpo(episodes: list[Episode], context: Context, eta: Weight = 0.2, phi: Positive = 2.0) -> list[Credit]:
    """GRPO's advantage, amplified after the forks whose outcomes differ most.

    A = Z(R) + eta * sign * clip(Z(the std of R at its fork; the batch's forks), +-|Z(R)| / phi)
    Before its first fork, a parent gets the mean Z(R) at that fork. Between two forks, it gets the average
    of its A at the earlier one and the mean Z(R) at the later.
    """
    base = by_group(episodes, lambda members: grpo([episodes[i] for i in members]).tolist())
    index_of = {(episode.group_key, episode.id): i for i, episode in enumerate(episodes)}
    forks: dict[tuple[int, Place], list[int]] = defaultdict(list)
    for i, episode in enumerate(episodes):
        if episode.fork and (episode.group_key, episode.fork.episode) in index_of:
            forks[index_of[episode.group_key, episode.fork.episode], episode.fork.place].append(i)
    rewards = steps.totals(episodes)[0].tolist()
    stds = {key: pstdev(rewards[i] for i in (key[0], *members)) for key, members in forks.items()}
    mean, scale = (fmean(stds.values()), pstdev(stds.values())) if forks else (0.0, 0.0)
    final, spans = list(base), defaultdict[int, dict[Place, float]](dict)
    for (parent, place), members in sorted(forks.items()):
        contrast = (stds[parent, place] - mean) / scale if scale >= EPSILON else 0.0
        shared = fmean(base[i] for i in (parent, *members))
        spans[parent][place] = (final[parent] + shared) / 2 if spans[parent] else shared
        for i in (parent, *members):
            bound = abs(base[i]) / phi
            final[i] = base[i] + eta * np.sign(base[i]) * np.clip(contrast, -bound, bound)
    return [credit_by_segment(episode, spans[i], final[i]) for i, episode in enumerate(episodes)]
