"""GAGPO: generalised advantage estimation with tabular values from the group."""

import numpy as np

from saltus.credit import steps, tree
from saltus.credit.contract import Credit, Fraction, method
from saltus.credit.episode_level import episode_term
from saltus.credit.graph import graph_of
from saltus.credit.normalisation import normalise
from saltus.records import Episode


@method(source="description", reference="arXiv:2605.13217")
def gagpo(
    group: list[Episode], gamma: Fraction = 0.95, lam: Fraction = 0.8, divide_by_std: bool = True
) -> list[Credit]:
    """Generalised advantage estimation, with each state's mean return in place of a critic.

    A_t = Z(sum_u (gamma * lam)^(u - t) * (r_u + gamma * V(s_{u+1}) - V(s_u)); all steps)
    """
    graph = graph_of(group)
    returns, magnitudes = steps.returns(group, gamma)
    values = graph.node_means(returns)
    discounted_next = gamma * np.where(graph.is_last, 0, values[graph.targets])
    td_errors = steps.rewards(group) + discounted_next - values[graph.sources]
    estimates = steps.discount(td_errors, steps.lengths(group), gamma * lam)
    scores = normalise(estimates, None, magnitudes, divide_by_std=divide_by_std, copies=tree.copies(group))
    base = episode_term(group, "episodes", divide_by_std)
    return steps.split(group, scores, base=base, matches=graph.sources)
