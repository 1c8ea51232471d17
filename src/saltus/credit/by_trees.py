"""Helpers for groups whose episodes branch from one another."""

import numpy as np

from saltus.credit import steps
from saltus.credit.contract import Credit, Floats, Ints
from saltus.credit.pooling import normalise
from saltus.records import Episode, Place

SPLIT = "suffix_from"
"""The key in `Episode.metadata` for the step at which the episode's suffix begins."""
RETRY = "retry"
"""The key in `Episode.metadata` for the number of rounds that failed before the episode."""


def _standard(group: list[Episode], sets: Ints | None = None, population: bool = False) -> Floats:
    """Standardise each episode's total reward among the episodes that have the same label in `sets`."""
    rewards, magnitudes = steps.totals(group)
    sets = None if sets is None else np.unique(sets, return_inverse=True)[1]
    return normalise(rewards, sets, magnitudes, population=population)


def _branches(group: list[Episode], parent: Episode) -> list[tuple[Place, int]]:
    """Return the fork point, and the index in the group, of each branch of `parent`."""
    return [(e.fork.place, i) for i, e in enumerate(group) if e.fork and e.fork.episode == parent.id]


def _by_place(episode: Episode, segments: dict[Place, float], last: float) -> Credit:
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


def _whole_number(episode: Episode, key: str, default: int) -> int:
    """Read an integer from the episode's metadata, where a log may hold any type."""
    value = episode.metadata.get(key)
    return value if type(value) is int else default
