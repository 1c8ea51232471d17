"""Estimators that give every step of an episode the same advantage."""

from typing import Literal

import numpy as np

from saltus.credit import steps
from saltus.credit.contract import Floats, Ints, Pool, method
from saltus.credit.normalisation import normalise
from saltus.records import Episode


def _pool_counts(group: list[Episode], pool: Pool) -> Ints:
    """Return how many times each episode's reward counts in the statistics."""
    return steps.lengths(group) if pool == "steps" else np.ones(len(group), dtype=np.intp)


@method(source="vectors", reference="arXiv:2402.03300")
def grpo(group: list[Episode], pool: Pool = "episodes", divide_by_std: bool = True) -> Floats:
    """The episode's reward, standardised within its group.

    A = (R - mean R) / (sd R + 1e-6)

    `pool="steps"` counts each R once for each of its steps in the mean and deviation, as verl-agent does.
    """
    rewards, magnitudes = steps.totals(group)
    counts = _pool_counts(group, pool)
    rows = np.arange(len(group)).repeat(counts)
    scores = normalise(rewards[rows], None, magnitudes[rows], divide_by_std=divide_by_std)
    return scores[counts.cumsum() - 1]


@method(source="vectors", reference="arXiv:2503.20783")
def dr_grpo(group: list[Episode], pool: Pool = "episodes", divide_by_std: Literal[False] = False) -> Floats:
    """The episode's reward less the mean of its group.

    A = R - mean R
    """
    return grpo(group, pool, divide_by_std)


@method(source="vectors", reference="arXiv:2402.14740")
def rloo(group: list[Episode], pool: Pool = "episodes") -> Floats:
    """The episode's reward less the mean of the others.

    A = n / (n - 1) * (R - mean R), for a pool of n
    """
    n = int(_pool_counts(group, pool).sum())
    return n / max(n - 1, 1) * dr_grpo(group, pool)


def episode_term(group: list[Episode], pool: Pool = "episodes", divide_by_std: bool = True) -> Floats:
    """Return the `grpo` advantage of each step's episode, as a flat array."""
    return grpo(group, pool, divide_by_std).repeat(steps.lengths(group))


def standardised_rewards(group: list[Episode], sets: Ints | None = None, population: bool = False) -> Floats:
    """Standardise each episode's total reward among the episodes that have the same label in `sets`."""
    rewards, magnitudes = steps.totals(group)
    sets = None if sets is None else np.unique(sets, return_inverse=True)[1]
    return normalise(rewards, sets, magnitudes, population=population)


@method(needs_reward=False, weighs=True)
def uniform(group: list[Episode]) -> list[float]:
    """A weight of 1 for every step, with or without a reward: for imitation, and for losses over pairs."""
    return [1.0] * len(group)
