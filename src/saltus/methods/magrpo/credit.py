"""The advantage estimator of the method `magrpo`."""

import numpy as np

from saltus.credit import steps, tree
from saltus.credit.contract import Credit, Fraction, method
from saltus.credit.episode_level import episode_term
from saltus.credit.pooling import mean, normalise
from saltus.records import Episode


@method(source="code", reference="arXiv:2508.04652; CoMLRL")
def magrpo(group: list[Episode], gamma: Fraction = 0.9) -> list[Credit]:
    """On a tree of forks, a joint action's return less the mean of those drawn at the same node.

    Q = r + gamma * mean of its children's Q;  A = Q - mean of its siblings' Q
    """
    nodes, turns = tree.nodes(group), steps.turns(group)
    first = np.unique(nodes, return_index=True)[1]
    above = tree.parents(group, nodes)
    returns = steps.rewards(group)[first]
    magnitudes = np.abs(returns)
    for turn in range(turns.max(), 0, -1):
        level = turns[first] == turn
        for values in (returns, magnitudes):
            values[above[level]] += gamma * mean(values[level], above[level])  # Once for each parent.
    advantages = normalise(returns, above, magnitudes, divide_by_std=False)
    return steps.split(group, advantages[nodes], base=episode_term(group, divide_by_std=False))
