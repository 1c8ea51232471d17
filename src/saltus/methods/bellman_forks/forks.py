"""A forking rule that spends its budget where `bellman`'s state values are least certain."""

import math

import numpy as np
from pydantic import PositiveInt

from saltus.credit import steps
from saltus.credit.contract import Floats, Fraction, Positive
from saltus.credit.graph import graph_of
from saltus.credit.normalisation import EPSILON
from saltus.credit.state_keys import keyed
from saltus.methods.bellman.credit import next_state_discounts
from saltus.records import Episode
from saltus.rollout.tree import Plans, Tree


def td_variances(group: list[Episode], gamma: float, prior: float) -> tuple[Floats, Floats]:
    """Return each state's mean squared TD error, and its number of visits.

    Both include `prior` pseudo-visits, which have the variance of the group's returns, or 1 if that is 0.
    """
    graph, rewards, returns = graph_of(group), steps.rewards(group), steps.returns(group, gamma)[0]
    mean_return = np.average(returns, weights=graph.weights)
    variance = np.average((returns - mean_return) ** 2, weights=graph.weights)
    visits, onward = graph.node_sums() + prior, next_state_discounts(group, graph, gamma)
    values = graph.solve(visits, onward, graph.node_sums(rewards) + prior * mean_return)
    td_errors = rewards + onward * values[graph.targets] - values[graph.sources]
    prior_variance = variance if variance > EPSILON**2 else 1
    return (graph.node_sums(td_errors**2) + prior * prior_variance) / visits, visits


def least_certain(tree: Tree, rounds: PositiveInt = 2, gamma: Fraction = 0.9, prior: Positive = 0.7) -> Plans:
    """In each of `rounds`, fork at the states where one more visit most reduces the variance of the value.

    Give it the `gamma` and `prior` of the estimator `bellman`. A state is entered by the shortest path that
    any episode took to it, which leaves the most turns.
    """
    yield tree.fresh(tree.roots)
    for rounds_left in range(rounds, 0, -1):
        episodes = tree.sound
        if not episodes:
            return
        views = keyed(episodes, tree.keys)
        group = [view.episode for view in views]
        variances, visits = td_variances(group, gamma, prior)
        # If the keys skip all of an episode's steps, it gets one placeholder, which is none of its turns.
        places = [(e.id, t) for e, view in zip(episodes, views, strict=True) for t in view.places or [-1]]
        state = dict(zip(places, graph_of(group).sources.tolist(), strict=True))
        entries: dict[int, tuple[Episode, int]] = {}
        for episode, turn in sorted(tree.sampled_turns(), key=lambda node: node[1]):
            if (episode.id, turn) in state:
                entries.setdefault(state[episode.id, turn], (episode, turn))
        states = tree.rng.sample(list(entries), len(entries))  # Shuffled, to break ties at random.
        attempts = []
        for _ in range(math.ceil(tree.room / rounds_left) if states else 0):
            best = states[np.argmax((variances / (visits * (visits + 1)))[states].round(9))]
            visits[best] += 1
            attempts.append(tree.fork(*entries[best]))
        yield attempts
