"""Forks that go by rewards, and not by the model's uncertainty."""

import itertools
import math
from statistics import fmean

import numpy as np
from pydantic import PositiveInt

from saltus.credit.bellman import doubts
from saltus.credit.by_trees import SPLIT
from saltus.credit.contract import Fraction, Positive
from saltus.credit.graph import graph_of
from saltus.credit.keying import keyed
from saltus.credit.steps import succeeded
from saltus.errors import SaltusError
from saltus.parts import marked
from saltus.records import Episode
from saltus.rollout.branching.tree import Plans, Tree
from saltus.rollout.played import is_sound


def _depths(episode: Episode, rate: float, usual_turns: float) -> list[int]:
    """How many last turns to draw again, for each try."""
    if episode.ending in ("reply_length", "context_length") or not episode.steps[-1].valid:
        return []
    if 0.5 < rate < 1 and succeeded(episode) and len(episode.steps) - usual_turns >= 0.1:
        return [2] * 5
    if rate == 1:
        return [1]
    if rate < 0.5 and not succeeded(episode):
        return [1, 1, 2, 2, 3, 3]
    return [1, 1, 2, 2] if rate <= 0.75 or not succeeded(episode) else []


def _is_contrast(one: Episode, other: Episode, rate: float) -> bool:
    if succeeded(one) != succeeded(other):
        return True
    only_length_differs = one.reward == other.reward and len(one.steps) != len(other.steps)
    return 0.5 < rate < 1 and bool(succeeded(one)) and only_length_differs


@marked(fills=False)  # An episode that it has not searched from would be out of place.
def contrasts(tree: Tree) -> Plans:
    """BranPO: play the last turns again, ever further back, until they end otherwise. Keep only that try."""
    yield tree.fresh(tree.roots)
    sound = tree.sound
    turns = [len(episode.steps) for episode in sound if succeeded(episode)]
    rate = len(turns) / max(1, len(sound))
    searches = [(episode, _depths(episode, rate, fmean(turns or [0]))) for episode in sound]
    while tried := [(episode, depths) for episode, depths in searches if depths][: tree.room]:
        splits = [max(0, len(episode.steps) - depths.pop(0)) for episode, depths in tried]
        yield [tree.fork(episode, split) for (episode, _), split in zip(tried, splits, strict=True)]
        for (episode, depths), split, other in zip(tried, splits, tree.latest, strict=True):
            tree.note(episode, **{SPLIT: split})
            if is_sound(other) and _is_contrast(episode, other, rate):
                depths.clear()
            else:
                tree.discard(other)


def failed_attempts(tree: Tree, width: PositiveInt = 4, score: str = "") -> Plans:
    """MURPHY: level by level, give a failed attempt `width` next attempts, the most promising first."""
    yield tree.fresh(tree.roots)
    given = {name for episode in tree.sound for step in episode.steps for name in step.signals}
    if score and score not in given and any(episode.steps[0].valid for episode in tree.sound):
        raise SaltusError(f"source.forks.score is {score!r}, and the environment gives no such signal")
    for turn in itertools.count(1):
        if all(len(episode.steps) <= turn for episode in tree.sound):
            return
        if not (failed := [episode for episode, own in tree.own_turns() if own == turn]):
            continue  # As at an opponent's turn.
        last = [episode.steps[turn - 1] for episode in failed]
        promise = [(step.signals.get(score) if score else step.reward) or 0.0 for step in last]
        levels = max(len(episode.steps) for episode in failed) - turn
        order = np.argsort(np.negative(promise), kind="stable")
        wanted = [failed[at] for at in order for _ in range(width - 1)]
        yield [tree.fork(episode, turn) for episode in wanted[: math.ceil(tree.room / levels)]]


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
