"""The forking rule of the method `bellman_forks`."""

import math

import numpy as np
from pydantic import PositiveInt

from saltus.credit import steps
from saltus.credit.contract import Floats, Fraction, Positive
from saltus.credit.graph import graph_of
from saltus.credit.keying import keyed
from saltus.credit.pooling import GUARD
from saltus.methods.bellman.credit import _onward
from saltus.records import Episode
from saltus.rollout.tree import Plans, Tree


def doubts(group: list[Episode], gamma: float, prior: float) -> tuple[Floats, Floats]:
    """For each node, the variance of r + gamma * V(s') over the steps from it, and their number.

    Both take in the `prior` imagined steps, which have the variance of the group's returns, or 1 if none.
    """
    graph, rewards, returns = graph_of(group), steps.rewards(group), steps.returns(group, gamma)[0]
    usual = np.average(returns, weights=graph.weights)
    scatter = np.average((returns - usual) ** 2, weights=graph.weights)
    visits, onward = graph.node_sums() + prior, _onward(group, graph, gamma)
    values = graph.solve(visits, onward, graph.node_sums(rewards) + prior * usual)
    errors = rewards + onward * values[graph.targets] - values[graph.sources]
    return (graph.node_sums(errors**2) + prior * (scatter if scatter > GUARD**2 else 1)) / visits, visits


def least_certain(tree: Tree, rounds: PositiveInt = 2, gamma: Fraction = 0.9, prior: Positive = 0.7) -> Plans:
    """Ours: fork in the states where one more try would most reduce the variance of `bellman`'s value.

    A state is entered by the shortest way that any episode found, which leaves the most turns.
    """
    yield tree.fresh(tree.roots)
    for left in range(rounds, 0, -1):
        if not (sound := tree.sound):
            return
        seen = keyed(sound, tree.keys)
        group = [own.episode for own in seen]
        spreads, visits = doubts(group, gamma, prior)
        # An episode whose steps the keys all skip has one all the same, which is none of its turns.
        places = [(e.id, turn) for e, own in zip(sound, seen, strict=True) for turn in own.places or [-1]]
        state = dict(zip(places, graph_of(group).sources.tolist(), strict=True))
        ways_in: dict[int, tuple[Episode, int]] = {}
        for episode, turn in sorted(tree.own_turns(), key=lambda own: own[1]):
            if (episode.id, turn) in state:
                ways_in.setdefault(state[episode.id, turn], (episode, turn))
        states, plans = tree.draw.sample(list(ways_in), len(ways_in)), []  # Ties fall by chance.
        for _ in range(math.ceil(tree.room / left) if states else 0):
            best = states[np.argmax((spreads / (visits * (visits + 1)))[states].round(9))]
            visits[best] += 1
            plans.append(tree.fork(*ways_in[best]))
        yield plans
