"""MT-GRPO: the tool-calling turn gets an advantage of its own, on top of the outcome's."""

import numpy as np

from saltus.credit import steps
from saltus.credit.contract import Credit, Weight, method
from saltus.credit.normalisation import normalise
from saltus.records import Episode


@method(source="description", reference="arXiv:2505.11821")
def mt_grpo(group: list[Episode], turn_weight: Weight = 1.0) -> list[Credit]:
    """The outcome's advantage, and for the first turn also that of the intermediate rewards.

    A_1 = Z(R_outcome) + turn_weight * Z(R_before), and A_t = Z(R_outcome) after it; a lone turn gets Z(R)
    R_outcome is the last step's reward, and R_before the sum of the others
    """
    lengths, (rewards, magnitudes) = steps.lengths(group), steps.totals(group)
    outcomes = steps.rewards(group)[lengths.cumsum() - 1]
    total, outcome, intermediate = (
        normalise(values, None, magnitudes, eps=1e-4).repeat(lengths)
        for values in (rewards, outcomes, rewards - outcomes)
    )
    multi_turn = outcome + turn_weight * intermediate * (steps.turns(group) == 0)
    return steps.split(group, np.where(lengths.repeat(lengths) == 1, total, multi_turn), base=total)
