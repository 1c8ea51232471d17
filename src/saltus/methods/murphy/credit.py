"""The advantage estimator of the method `murphy`."""

from typing import Literal

import numpy as np

from saltus.credit import steps, tree
from saltus.credit.contract import Credit, Fraction, method
from saltus.credit.episode_level import episode_term
from saltus.credit.pooling import mean, normalise
from saltus.records import Episode


@method(source="description", reference="MURPHY", signal_settings=["score"])
def murphy(
    group: list[Episode], backup: Literal["max", "mean"] = "max", gamma: Fraction = 0.9, score: str = ""
) -> list[Credit]:
    """What an attempt or any later one from it earned, against its siblings.

    A_t = Z(Q; the node's siblings); Q = max(r, the best child's Q), or with backup = "mean",
    Q = (r + gamma * the children's mean Q) / (turns that the tree has left); r is the reward, or a signal
    """
    ids, turns = tree.nodes(group), steps.turns(group)
    before, worth = tree.parents(group, ids), np.zeros(ids.max() + 1)
    worth[ids] = steps.signal(group, score) if score else steps.rewards(group)
    for turn in range(depth := turns.max(), 0, -1):
        level = np.unique(ids[turns == turn])
        above = before[level]
        if backup == "max":
            np.maximum.at(worth, above, worth[level].copy())
        else:
            worth[above] = (worth[above] + gamma * mean(worth[level], above)) / (depth - turn + 2)
    siblings = np.unique(before, return_inverse=True)[1]
    scores = normalise(worth, siblings)
    return steps.split(group, scores[ids], base=episode_term(group))
