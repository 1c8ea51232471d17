"""A group as flat arrays, with one entry for each step of each episode in turn, and the way back."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from saltus.credit.contract import Credit, Floats, Ints
from saltus.errors import MissingInput
from saltus.records import Episode


def lengths(group: Sequence[Episode]) -> Ints:
    return np.array([len(episode.steps) for episode in group], dtype=np.intp)


def turns(group: Sequence[Episode]) -> Ints:
    """Each step's place in its episode, from 0."""
    counts = lengths(group)
    return np.arange(counts.sum()) - (counts.cumsum() - counts).repeat(counts)


def left(group: Sequence[Episode]) -> Ints:
    """How many steps its episode has from each step on; 1 for the last."""
    counts = lengths(group)
    return counts.repeat(counts) - turns(group)


def owners(group: Sequence[Episode]) -> Ints:
    """Each step's episode."""
    return np.arange(len(group)).repeat(lengths(group))


def rewards(group: Sequence[Episode]) -> Floats:
    return np.array([step.reward for episode in group for step in episode.steps], dtype=np.float64)


def signal(group: Sequence[Episode], name: str) -> Floats:
    """It is 0 for a reply that was cut off before the environment could give one."""
    return np.array(
        [step.signals.get(name, 0) for episode in group for step in episode.steps], dtype=np.float64
    )


def tokens(group: Sequence[Episode], method: str) -> Ints:
    """How many tokens each step's replies have."""
    counts = [sum(len(call.reply) for call in step.calls) for episode in group for step in episode.steps]
    if not all(counts):
        raise MissingInput(f"{method} needs the tokens of every step's reply, which are in its `calls`")
    return np.array(counts, dtype=np.intp)


def succeeded(episode: Episode, success_at: float | None = None) -> bool | None:
    """Whether R reaches `success_at`; without that, `success`, or else R > 0. None if it is not known."""
    if success_at is None and episode.success is not None:
        return episode.success
    if (reward := episode.reward) is None:
        return None
    return reward > 0 if success_at is None else reward >= success_at


def won(group: Sequence[Episode]) -> NDArray[np.bool_]:
    """Whether each episode is known to have succeeded."""
    return np.array([bool(succeeded(episode)) for episode in group], dtype=np.bool_)


def totals(group: Sequence[Episode]) -> tuple[Floats, Floats]:
    """Each episode's reward R, and the magnitude of that sum (see `pooling.tied`)."""
    paid, owner = rewards(group), owners(group)
    return np.bincount(owner, paid).astype(np.float64), np.bincount(owner, np.abs(paid)).astype(np.float64)


def discount(values: Floats, lengths: Ints, gamma: float) -> Floats:
    """G_t = x_t + gamma * G_{t+1}, within each episode."""
    sums, start = values.tolist(), 0
    for length in lengths.tolist():
        for t in range(start + length - 2, start - 1, -1):
            sums[t] += gamma * sums[t + 1]
        start += length
    return np.array(sums)


def returns(group: Sequence[Episode], gamma: float, paid: Floats | None = None) -> tuple[Floats, Floats]:
    """Each step's discounted return G, and the magnitude of that sum. `paid` stands in for the rewards."""
    paid, counts = rewards(group) if paid is None else paid, lengths(group)
    found = discount(paid, counts, gamma)
    return found, discount(np.abs(paid), counts, gamma) if paid.min() < 0 else found


def split(group: Sequence[Episode], advantages: Floats, **others: Any) -> list[Credit]:
    """Cut flat arrays into each episode's credit. The `others` are further fields of `Credit`."""
    credits, end = [], 0
    for episode in group:
        own = slice(end, end := end + len(episode.steps))
        credits.append(Credit(advantages[own], **{name: values[own] for name, values in others.items()}))
    return credits
