"""HGPO: steps are compared within a hierarchy of groups, which share ever more of their history."""

import numpy as np
from pydantic import NonNegativeInt

from saltus.credit import steps, tree
from saltus.credit.contract import Credit, Fraction, Pool, Weight, method
from saltus.credit.episode_level import episode_term
from saltus.credit.matching import match, states
from saltus.credit.normalisation import EPSILON, ROUNDING, mean, normalise
from saltus.records import Episode


@method(source="vectors", reference="arXiv:2602.22817")
def hgpo(
    group: list[Episode],
    history: NonNegativeInt = 2,
    alpha: Weight = 1.0,
    gamma: Fraction = 0.95,
    with_episode_term: bool = False,
    pool: Pool = "episodes",
    divide_by_std: bool = True,
) -> list[Credit]:
    """The step's return against others that came through the same last states.

    A_t = the mean of z_k, weighted by (k + 1)^alpha, over the k in 1..history + 1 where z_k is not 0
    z_k = Z(G_t; the steps whose last k states are this step's), with the population deviation

    `with_episode_term` adds Z(R) as level k = 0, so that a step in an unshared state still gets an advantage.
    """
    returns, magnitudes = steps.returns(group, gamma)
    if (copies := tree.copies(group)) is not None:
        returns = mean(returns, copies)
    paths = [states(episode)[:-1] for episode in group]
    base = episode_term(group, pool, divide_by_std)
    levels = {0: base} if with_episode_term else {}
    matches = {}
    for k in range(1, min(history + 1, max(map(len, paths))) + 1):
        # A step with fewer than k states behind it is alone in its set.
        keys = (
            tuple(path[t - k : t]) if t >= k else object() for path in paths for t in range(1, len(path) + 1)
        )
        sets = matches[k] = match(keys)
        levels[k] = normalise(
            returns, sets, magnitudes, divide_by_std=divide_by_std, population=True, copies=copies
        )
        # Whether a level counts at all must not depend on rounding.
        levels[k][np.abs(returns - mean(returns, sets, copies)) <= ROUNDING * magnitudes] = 0
    scores = np.array(list(levels.values()))
    weights = (np.array(list(levels))[:, None] + 1.0) ** alpha * (scores != 0)
    return steps.split(
        group, (weights * scores).sum(0) / (weights.sum(0) + EPSILON), base=base, matches=matches[1]
    )
