"""A group with branches as a tree. A branch holds copies of its parent's first steps, which are no news."""

from collections.abc import Hashable, Sequence

import numpy as np

from saltus.credit import steps
from saltus.credit.contract import Ints
from saltus.credit.matching import match
from saltus.records import Episode


def nodes(episodes: Sequence[Episode]) -> Ints:
    """An id for each step, counted from 0, which a step and its copies share."""
    named = {(episode.group_key, episode.id): episode for episode in episodes}

    def owner(episode: Episode, turn: int) -> Hashable:
        if turn == len(episode.steps) - 1:  # A branch that stopped before a move of its own is still a leaf.
            return id(episode)
        for _ in episodes:  # The parents in a log may form a ring.
            if not (fork := episode.fork) or turn >= fork.place[0]:
                break
            if (name := (episode.group_key, fork.episode)) not in named:
                return name
            episode = named[name]
        return id(episode)

    return match((owner(e, t), t, step.action) for e in episodes for t, step in enumerate(e.steps))


def copies(episodes: Sequence[Episode]) -> Ints | None:
    """`nodes`, for the functions of `pooling`; None if no episode is a branch."""
    return nodes(episodes) if any(episode.fork for episode in episodes) else None


def parents(group: Sequence[Episode], ids: Ints) -> Ints:
    """For each node, the one before it. First steps have a root in common, whose id comes after all."""
    found = np.empty(root := ids.max() + 1, np.intp)
    found[ids] = np.where(steps.turns(group) == 0, root, np.roll(ids, 1))
    return found
