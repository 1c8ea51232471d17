"""AT2PO's advantages: values backed up the tree of turns."""

import numpy as np

from saltus.credit import steps, tree
from saltus.credit.contract import Credit, method
from saltus.credit.episode_level import standardised_rewards
from saltus.credit.normalisation import highest
from saltus.records import Episode


@method(source="code", reference="AT2PO: zzfoutofspace/ATPO")
def at2po(group: list[Episode]) -> list[Credit]:
    """The value of the step's node, backed up from the leaves with more weight on high-entropy turns.

    A_t = V(n); V(leaf) = Z(R); V(n) = the sum over its children c of softmax(H)_c * V(c)
    H = the mean of -log p over a turn's sampled tokens
    """
    ids, turns, base = tree.nodes(group), steps.turns(group), standardised_rewards(group, population=True)
    parents, count = tree.parents(group, ids), ids.max() + 1
    entropies, values = np.zeros(count), np.zeros(count + 1)
    entropies[ids] = highest(np.array([step.surprise for e in group for step in e.steps]), ids)
    weights = np.exp(entropies - highest(entropies, parents))
    weights /= np.bincount(parents, weights)[parents]
    values[ids[steps.remaining(group) == 1]] = base
    for turn in range(turns.max(), 0, -1):
        level = np.unique(ids[turns == turn])
        np.add.at(values, parents[level], weights[level] * values[level])
    return steps.split(group, values[ids], base=base.repeat(steps.lengths(group)))
