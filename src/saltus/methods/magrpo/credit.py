"""MAGRPO's advantage, which compares the joint actions that were sampled at one node of a tree."""

import numpy as np

from saltus.credit import steps, tree
from saltus.credit.contract import Credit, Fraction, method
from saltus.credit.episode_level import episode_term
from saltus.credit.normalisation import mean, normalise
from saltus.records import Episode


@method(source="code", reference="arXiv:2508.04652; CoMLRL")
def magrpo(group: list[Episode], gamma: Fraction = 0.9) -> list[Credit]:
    """Give a joint action its return, less the mean return of the actions sampled at the same node.

    Q = r + gamma * mean of its children's Q;  A = Q - mean of its siblings' Q
    """
    nodes, turns = tree.nodes(group), steps.turns(group)
    first = np.unique(nodes, return_index=True)[1]
    parents = tree.parents(group, nodes)
    returns = steps.rewards(group)[first]
    magnitudes = np.abs(returns)
    for turn in range(turns.max(), 0, -1):
        level = turns[first] == turn
        for values in (returns, magnitudes):
            values[parents[level]] += gamma * mean(values[level], parents[level])  # Once for each parent.
    advantages = normalise(returns, parents, magnitudes, divide_by_std=False)
    return steps.split(group, advantages[nodes], base=episode_term(group, divide_by_std=False))
