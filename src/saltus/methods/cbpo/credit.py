"""The advantage estimator of the method `cbpo`."""

from collections import defaultdict
from statistics import fmean, pstdev
from typing import Any

import numpy as np

from saltus.credit import steps
from saltus.credit.by_trees import _by_place
from saltus.credit.calling import by_group
from saltus.credit.contract import Context, Credit, Positive, Weight, method
from saltus.credit.episode_level import grpo
from saltus.credit.pooling import GUARD
from saltus.errors import SaltusError
from saltus.records import Episode, Place


def _keeps_signs(eta: float, phi: float, **others: Any) -> None:
    if eta >= phi:
        raise SaltusError("cbpo needs eta below phi, or an advantage could change its sign")


@method(source="paper", reference="arXiv:2608.24300", check=_keeps_signs)
def cbpo(episodes: list[Episode], context: Context, eta: Weight = 0.2, phi: Positive = 2.0) -> list[Credit]:
    """GRPO, strengthened after the forks whose outcomes differ most.

    A = Z(R) + eta * sign * clip(Z(the deviation of R at its fork; the batch's forks), +-|Z(R)| / phi)
    Before a fork, a parent gets the mean Z(R) there; between two, the average of both rules.
    """
    base = by_group(episodes, lambda members: grpo([episodes[at] for at in members]).tolist())
    parents = {(episode.group_key, episode.id): at for at, episode in enumerate(episodes)}
    forks: dict[tuple[int, Place], list[int]] = defaultdict(list)
    for at, episode in enumerate(episodes):
        if episode.fork and (parent := parents.get((episode.group_key, episode.fork.episode))) is not None:
            forks[parent, episode.fork.place].append(at)
    rewards = steps.totals(episodes)[0].tolist()
    spreads = {key: pstdev(rewards[at] for at in (key[0], *members)) for key, members in forks.items()}
    middle, scale = (fmean(spreads.values()), pstdev(spreads.values())) if forks else (0.0, 0.0)
    last, stretches = list(base), defaultdict[int, dict[Place, float]](dict)
    for (parent, place), members in sorted(forks.items()):
        contrast = (spreads[parent, place] - middle) / scale if scale >= GUARD else 0.0
        shared = fmean(base[at] for at in (parent, *members))
        stretches[parent][place] = (last[parent] + shared) / 2 if stretches[parent] else shared
        for at in (parent, *members):
            most = abs(base[at]) / phi
            last[at] = base[at] + eta * np.sign(base[at]) * np.clip(contrast, -most, most)
    return [_by_place(episode, stretches[at], last[at]) for at, episode in enumerate(episodes)]
