"""A group with branches as a tree. A branch holds copies of its parent's first steps, which count once."""

from collections.abc import Hashable, Sequence

import numpy as np

from saltus.credit import steps
from saltus.credit.contract import Credit, Ints
from saltus.credit.matching import match
from saltus.records import Episode, Place


def nodes(episodes: Sequence[Episode]) -> Ints:
    """Number the steps from 0, giving a step and its copies the same id."""
    by_id = {(episode.group_key, episode.id): episode for episode in episodes}

    def origin(episode: Episode, turn: int) -> Hashable:
        """Identify the episode that first took this step."""
        if turn == len(episode.steps) - 1:  # A branch that stopped before a move of its own is still a leaf.
            return id(episode)
        for _ in episodes:  # The loop is bounded, since the parents in a log may form a cycle.
            fork = episode.fork
            if not fork or turn >= fork.place[0]:
                break
            parent = (episode.group_key, fork.episode)
            if parent not in by_id:
                return parent
            episode = by_id[parent]
        return id(episode)

    return match((origin(e, t), t, step.action) for e in episodes for t, step in enumerate(e.steps))


def copies(episodes: Sequence[Episode]) -> Ints | None:
    """Return `nodes`, for the argument `copies` of `normalise`, or None if no episode is a branch."""
    return nodes(episodes) if any(episode.fork for episode in episodes) else None


def parents(group: Sequence[Episode], ids: Ints) -> Ints:
    """Return each node's parent. First steps share a root, whose id is one more than the highest."""
    root = ids.max() + 1
    parent_ids = np.empty(root, np.intp)
    parent_ids[ids] = np.where(steps.turns(group) == 0, root, np.roll(ids, 1))
    return parent_ids


def branches_of(group: list[Episode], parent: Episode) -> list[tuple[Place, int]]:
    """Return the fork point, and the index in the group, of each branch of `parent`."""
    return [(e.fork.place, i) for i, e in enumerate(group) if e.fork and e.fork.episode == parent.id]


def credit_by_segment(episode: Episode, segments: dict[Place, float], last: float) -> Credit:
    """Build a `Credit` from an advantage for each segment of tokens, keyed by where the segment ends.

    The tokens after the last segment get `last`. A step's own advantage is the mean over its tokens.
    """
    ordered = sorted(segments.items())

    def advantage(place: Place) -> float:
        return next((value for end, value in ordered if place < end), last)

    tokens = [
        np.array([advantage((t, c, i)) for c, call in enumerate(step.calls) for i in call.scored])
        for t, step in enumerate(episode.steps)
    ]
    means = [values.mean() if len(values) else advantage((t, 0, 0)) for t, values in enumerate(tokens)]
    return Credit(np.array(means), token_advantages=tokens if segments else None)
