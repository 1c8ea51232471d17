"""The advantage estimator of the method `igpo`."""

import numpy as np

from saltus.credit import steps
from saltus.credit.contract import Credit, Floats, Fraction, Ints, method
from saltus.credit.episode_level import episode_term
from saltus.credit.pooling import normalise
from saltus.records import Episode


def _z(values: Floats, sets: Ints | None) -> Floats:
    """Z as IGPO's code has it."""
    return normalise(values, sets, population=True, floor=1e-8)


def _gains_then_outcome(group: list[Episode]) -> Floats:
    outcomes = steps.totals(group)[0].repeat(steps.lengths(group))
    return np.where(steps.left(group) == 1, outcomes, steps.signal(group, "gain"))


@method(source="description", reference="arXiv:2510.14967", signals=("gain",))
def igpo(group: list[Episode], gamma: Fraction = 1.0, together: bool = True) -> list[Credit]:
    """How much likelier this step and the later ones made the right answer, plus the outcome.

    A_t = sum_u gamma^(u - t) * Z(x_u), where x is the gain, and at the last step R
    Gains and outcomes are normalised `together`, or each kind alone.
    """
    kinds = None if together else (steps.left(group) > 1).astype(np.intp)
    scores = _z(_gains_then_outcome(group), kinds)
    return steps.split(group, steps.discount(scores, steps.lengths(group), gamma), base=episode_term(group))
