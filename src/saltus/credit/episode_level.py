"""Methods that give every step of an episode the same advantage."""

from typing import Literal

import numpy as np

from saltus.credit import steps
from saltus.credit.contract import Floats, Ints, Pool, method
from saltus.credit.pooling import normalise
from saltus.parts import Part
from saltus.records import Episode


def _copies(group: list[Episode], pool: Pool) -> Ints:
    """How many times each episode's reward counts in the statistics."""
    return steps.lengths(group) if pool == "steps" else np.ones(len(group), dtype=np.intp)


@method(source="vectors", reference="arXiv:2402.03300")
def grpo(group: list[Episode], pool: Pool = "episodes", divide_by_std: bool = True) -> Floats:
    """The episode's reward, standardised within its group.

    A = (R - mean R) / (sd R + 1e-6)
    """
    rewards, magnitudes = steps.totals(group)
    copies = _copies(group, pool)
    rows = np.arange(len(group)).repeat(copies)
    scores = normalise(rewards[rows], None, magnitudes[rows], divide_by_std=divide_by_std)
    return scores[copies.cumsum() - 1]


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
    n = int(_copies(group, pool).sum())
    return n / max(n - 1, 1) * dr_grpo(group, pool)


def episode_term(group: list[Episode], pool: Pool = "episodes", divide_by_std: bool = True) -> Floats:
    """GRPO's advantage, for each step."""
    return grpo(group, pool, divide_by_std).repeat(steps.lengths(group))


EPISODE_LEVEL: dict[str, Part] = {function.__name__: function for function in (grpo, dr_grpo, rloo)}
