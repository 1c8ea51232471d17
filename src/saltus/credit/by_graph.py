"""Methods that give values to the nodes of a group's graph, and credit a step by where it led."""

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


@method(source="vectors", reference="arXiv:2606.22995")
def g2po(
    group: list[Episode],
    gamma: Fraction = 0.95,
    step_weight: Weight = 1.0,
    success_reward: float | None = None,
    pool: Pool = "episodes",
    divide_by_std: bool = True,
) -> list[Credit]:
    """GRPO, plus the value of the next state, against the same state's other steps and all steps' gains.

    A_t = Z(R) + step_weight * (Z(W_t; the steps taken in the same state) + Z(W_t - V(s_t); all steps))
    V(s) = the mean of gamma^(steps left) * R over the visits to s; W_t = V(s_{t+1}), or at the end R if won
    """
    graph, lengths = graph_of(group), steps.lengths(group)
    rewards, magnitudes = steps.totals(group)
    won = steps.won(group) if success_reward is None else rewards == success_reward
    values = graph.node_means(gamma ** steps.left(group) * rewards.repeat(lengths))
    reached = np.where(graph.is_last, (rewards * won).repeat(lengths), values[graph.targets])
    scale, copies = np.full(len(reached), magnitudes.max()), tree.copies(group)
    node_term = normalise(reached, graph.sources, scale, divide_by_std=divide_by_std, copies=copies)
    gains = reached - values[graph.sources]
    edge_term = normalise(gains, None, scale, divide_by_std=divide_by_std, copies=copies)
    base = episode_term(group, pool, divide_by_std)
    return steps.split(group, base + step_weight * (node_term + edge_term), base=base, matches=graph.sources)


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
    onward = gamma * np.where(graph.is_last, 0, values[graph.targets])
    surprises = steps.rewards(group) + onward - values[graph.sources]
    estimates = steps.discount(surprises, steps.lengths(group), gamma * lam)
    scores = normalise(estimates, None, magnitudes, divide_by_std=divide_by_std, copies=tree.copies(group))
    base = episode_term(group, "episodes", divide_by_std)
    return steps.split(group, scores, base=base, matches=graph.sources)
