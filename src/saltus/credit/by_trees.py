"""Methods for groups whose episodes branch from one another. On a plain group, the tree has one fork."""

import numpy as np

from saltus.credit import steps
from saltus.credit.contract import Credit, Floats, Ints
from saltus.credit.pooling import normalise
from saltus.records import Episode, Place

SPLIT, RETRY = "suffix_from", "retry"
"""Keys of `Episode.metadata`: the step where its suffix begins, and how many rounds failed before it."""


def _standard(group: list[Episode], sets: Ints | None = None, population: bool = False) -> Floats:
    """Z(R), within each set of episodes."""
    rewards, magnitudes = steps.totals(group)
    sets = None if sets is None else np.unique(sets, return_inverse=True)[1]
    return normalise(rewards, sets, magnitudes, population=population)


def _branches(group: list[Episode], parent: Episode) -> list[tuple[Place, int]]:
    """Where the parent was forked, and which members came of it."""
    return [(e.fork.place, at) for at, e in enumerate(group) if e.fork and e.fork.episode == parent.id]


def _by_place(episode: Episode, stretches: dict[Place, float], last: float) -> Credit:
    """Each token gets the value of the first place after it, or else `last`."""
    ordered = sorted(stretches.items())

    def value(place: Place) -> float:
        return next((own for end, own in ordered if place < end), last)

    tokens = [
        np.array([value((t, c, at)) for c, call in enumerate(step.calls) for at in call.scored])
        for t, step in enumerate(episode.steps)
    ]
    means = [own.mean() if len(own) else value((t, 0, 0)) for t, own in enumerate(tokens)]
    return Credit(np.array(means), token_advantages=tokens if stretches else None)


def _whole_number(episode: Episode, key: str, default: int) -> int:
    return value if type(value := episode.metadata.get(key)) is int else default
