"""Bellman: policy evaluation on the graph of a group's episodes, as a baseline without a critic."""

import hashlib

import numpy as np

from saltus.credit import steps, tree
from saltus.credit.calling import groups
from saltus.credit.contract import Context, Credit, Floats, Fraction, Ints, Positive, method
from saltus.credit.graph import Graph, graph_of
from saltus.credit.matching import match, states
from saltus.credit.normalisation import EPSILON, highest, mean, normalise, spread, tied
from saltus.records import Episode


@method(source="original", reads_end=True)
def bellman(
    episodes: list[Episode],
    context: Context,
    gamma: Fraction = 0.9,
    prior: Positive = 0.7,
    memory: Fraction = 0.0,
) -> list[Credit]:
    """The one-step advantage, on state values solved from the group's graph.

    A_t = (1 - u) * (Q(s_t, a_t) - V(s_t)) / rms + u * Z(R), where u grows to 1 as fewer states are shared
    V(s) = (sum of r + gamma * V(s') over the steps from s + prior * mean G) / (their number + prior)

    `prior` is a count of pseudo-visits to each state, which shrink its value toward the group's mean return.
    `memory` is the share of a state's visits in earlier updates, on the same task, that still counts.
    """
    # It takes the whole batch only so that one sparse solve serves all groups.
    members = groups(episodes)
    order = [i for group in members for i in group]
    batch, sizes = [episodes[i] for i in order], list(map(len, members))
    graph = _disjoint_union([graph_of([episodes[i] for i in group]) for group in members])
    lengths, rewards, sources = steps.lengths(batch), steps.rewards(batch), graph.sources
    episode_groups = np.arange(len(sizes)).repeat(sizes)
    step_groups, (returns, magnitudes) = episode_groups.repeat(lengths), steps.returns(batch, gamma)
    copies, visits, discounts = (
        tree.copies(batch),
        graph.node_sums(),
        next_state_discounts(batch, graph, gamma),
    )

    # Pseudo-visits keep a rare state near the group's mean, and give cycles a solution at any gamma.
    prior_visits, prior_sums = np.full(graph.nodes, prior, np.float64), np.zeros(graph.nodes)
    prior_sums[sources] = prior * mean(returns, step_groups, copies)
    if memory:
        keys = _memory_keys(batch, graph)
        old_visits, old_values = np.array([context.state.get(key, (0, 0)) for key in keys], np.float64).T
        prior_visits += memory * old_visits
        prior_sums += memory * old_visits * old_values
    values = graph.solve(visits + prior_visits, discounts, graph.node_sums(rewards) + prior_sums)
    if memory:
        entries = zip(keys, (visits + prior_visits - prior).tolist(), values.tolist(), strict=True)
        context.state.update({key: [count, value] for key, count, value in entries if key})

    actions = match(step.action for episode in batch for step in episode.steps)
    state_actions = np.unique(sources * len(sources) + actions, return_inverse=True)[1]
    advantages = mean(rewards + discounts * values[graph.targets], state_actions, copies) - values[sources]
    starts = lengths.cumsum() - lengths
    advantages[tied(returns[starts], episode_groups, magnitudes[starts]).repeat(lengths)] = 0
    advantages /= np.sqrt(mean(advantages**2, step_groups, copies)) + EPSILON

    totals, total_magnitudes = steps.totals(batch)
    base = normalise(totals, episode_groups, total_magnitudes).repeat(lengths)
    fallback = _unshared_fraction(batch, graph, step_groups, copies) ** 2
    credits = steps.split(batch, (1 - fallback) * advantages + fallback * base, base=base, matches=sources)
    return [credits[i] for i in np.argsort(order)]


def next_state_discounts(batch: list[Episode], graph: Graph, gamma: float) -> Floats:
    """Return the discount on each step's next state, which is 0 at the end of an episode.

    An episode that met the turn limit is bootstrapped from its last state, if any step was taken from there.
    """
    truncated = np.array([episode.ending == "turn_limit" for episode in batch]).repeat(steps.lengths(batch))
    return np.where(~graph.is_last | (truncated & (graph.node_sums()[graph.targets] > 0)), gamma, 0.0)


def _disjoint_union(graphs: list[Graph]) -> Graph:
    offsets = np.cumsum([0, *(graph.nodes for graph in graphs)])
    shifts = offsets[:-1].repeat([len(graph.sources) for graph in graphs])
    return Graph(
        np.concatenate([graph.sources for graph in graphs]) + shifts,
        np.concatenate([graph.targets for graph in graphs]) + shifts,
        np.concatenate([graph.is_last for graph in graphs]),
        int(offsets[-1]),
        np.concatenate([graph.weights for graph in graphs]),
    )


def _unshared_fraction(batch: list[Episode], graph: Graph, step_groups: Ints, copies: Ints | None) -> Floats:
    """Return, for each step, the fraction of its group's steps whose state no other episode visited.

    A shared first step is not counted, since the episodes of a group always start alike.
    """
    episodes = steps.episode_indices(batch).astype(np.float64)
    if copies is not None:  # A step's copies all count as the first episode that holds it.
        episodes = -highest(-episodes, copies)
    unshared = spread(episodes, graph.sources) == 0
    counted = unshared | (steps.turns(batch) > 0)
    denominator = np.maximum(mean(1.0 * counted, step_groups, copies), 1e-12)
    return mean(1.0 * unshared, step_groups, copies) / denominator


def _memory_keys(batch: list[Episode], graph: Graph) -> list[str]:
    """Return each node's key in `Context.state`. It is empty for a node from which no step was taken."""
    keys = [""] * graph.nodes
    task_states = ((episode.task_id, state) for episode in batch for state in states(episode)[:-1])
    for node, task_state in dict(zip(graph.sources.tolist(), task_states, strict=True)).items():
        keys[node] = hashlib.blake2b(ascii(task_state).encode(), digest_size=9).hexdigest()
    return keys
