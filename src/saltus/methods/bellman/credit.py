"""The advantage estimator of the method `bellman`."""

import hashlib

import numpy as np
from numpy.typing import NDArray

from saltus.credit import steps, tree
from saltus.credit.calling import groups
from saltus.credit.contract import Context, Credit, Floats, Fraction, Ints, Positive, method
from saltus.credit.graph import Graph, graph_of
from saltus.credit.matching import match, states
from saltus.credit.pooling import GUARD, highest, mean, normalise, spread, tied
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

    It takes the whole batch only so that one sparse solve serves all groups.
    """
    members = groups(episodes)
    order = [at for group in members for at in group]
    batch, sizes = [episodes[at] for at in order], list(map(len, members))
    graph = Graph.union([graph_of([episodes[at] for at in group]) for group in members])
    lengths, rewards, sources = steps.lengths(batch), steps.rewards(batch), graph.sources
    group_of = np.arange(len(sizes)).repeat(sizes)
    groups_by_step, (returns, magnitudes) = group_of.repeat(lengths), steps.returns(batch, gamma)

    copies, visits, onward = tree.copies(batch), graph.node_sums(), _onward(batch, graph, gamma)

    # Imagined visits keep a rare state near the group's mean, and give cycles a solution at any gamma.
    imagined, imagined_sum = np.full(graph.nodes, prior), np.zeros(graph.nodes)
    imagined_sum[sources] = prior * mean(returns, groups_by_step, copies)
    if memory:
        names = _names(batch, graph)
        weight, value = np.array([context.state.get(name, (0, 0)) for name in names], np.float64).T
        imagined, imagined_sum = imagined + memory * weight, imagined_sum + memory * weight * value

    moves = sources * len(sources) + match(step.action for episode in batch for step in episode.steps)
    same_move = np.unique(moves, return_inverse=True)[1]

    values = graph.solve(visits + imagined, onward, graph.node_sums(rewards) + imagined_sum)
    gains = mean(rewards + onward * values[graph.targets], same_move, copies) - values[sources]
    if memory:
        kept = zip(names, (visits + imagined - prior).tolist(), values.tolist(), strict=True)
        context.state.update({name: [weight, value] for name, weight, value in kept if name})

    starts = lengths.cumsum() - lengths
    gains[tied(returns[starts], group_of, magnitudes[starts]).repeat(lengths)] = 0
    gains /= np.sqrt(mean(gains**2, groups_by_step, copies)) + GUARD
    totals, sizes_of_totals = steps.totals(batch)
    base = normalise(totals, group_of, sizes_of_totals).repeat(lengths)
    doubt = _unshared(graph, steps.owners(batch), steps.turns(batch) > 0, groups_by_step, copies) ** 2
    credits = steps.split(batch, (1 - doubt) * gains + doubt * base, base=base, matches=sources)
    return [credits[place] for place in np.argsort(order)]


def _onward(batch: list[Episode], graph: Graph, gamma: float) -> Floats:
    """What each step's next state counts for. An episode that was cut short goes on as others did there."""
    cut_short = np.array([episode.ending == "turn_limit" for episode in batch]).repeat(steps.lengths(batch))
    return np.where(~graph.is_last | (cut_short & (graph.node_sums()[graph.targets] > 0)), gamma, 0.0)


def _unshared(
    graph: Graph, owners: Ints, later: NDArray[np.bool_], groups_by_step: Ints, copies: Ints | None
) -> Floats:
    """For each step, the share of its group's steps taken in a state that no other episode was in.

    First steps do not count, since a group always starts alike.
    """
    whose = owners.astype(np.float64)
    alone = spread(whose if copies is None else -highest(-whose, copies), graph.sources) == 0
    counted = later | alone
    return mean(1.0 * alone, groups_by_step, copies) / np.maximum(
        mean(1.0 * counted, groups_by_step, copies), 1e-12
    )


def _names(batch: list[Episode], graph: Graph) -> list[str]:
    """What each node is remembered under; nothing, if no step was taken there."""
    names = [""] * graph.nodes
    keys = ((episode.task_id, key) for episode in batch for key in states(episode)[:-1])
    for node, key in dict(zip(graph.sources.tolist(), keys, strict=True)).items():
        names[node] = hashlib.blake2b(ascii(key).encode(), digest_size=9).hexdigest()
    return names
