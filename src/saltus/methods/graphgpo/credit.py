"""The advantage estimator of the method `graphgpo`."""

import numpy as np

from saltus.credit import steps, tree
from saltus.credit.contract import Credit, Fraction, Pool, Weight, method
from saltus.credit.episode_level import episode_term
from saltus.credit.graph import distances_to, graph_of
from saltus.credit.pooling import normalise
from saltus.records import Episode


@method(source="vectors", reference="arXiv:2605.26684", reads_end=True)
def graphgpo(
    group: list[Episode],
    gamma: Fraction = 0.1,
    step_weight: Weight = 1.0,
    episode_weight: Weight = 1.0,
    goal_reward: Weight = 10.0,
    pool: Pool = "episodes",
    divide_by_std: bool = True,
) -> list[Credit]:
    """GRPO, plus how near the step came to a success, against others from the same state.

    A_t = episode_weight * Z(R) + step_weight * Z(q_t; the steps taken in the same state)
    q_t = goal_reward * gamma^(the fewest steps that lead from the next state to any success)
    """
    graph = graph_of(group)
    goal = graph.nodes
    targets = np.where(graph.is_last & steps.won(group).repeat(steps.lengths(group)), goal, graph.targets)
    nearness = goal_reward * gamma ** distances_to(goal, graph.sources, targets)[targets]
    base = episode_weight * episode_term(group, pool, divide_by_std)
    step_term = normalise(nearness, graph.sources, divide_by_std=divide_by_std, copies=tree.copies(group))
    return steps.split(group, base + step_weight * step_term, base=base, matches=graph.sources)
