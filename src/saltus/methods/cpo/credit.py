"""CPO: GRPO on a judge's comparative scores in place of the rewards."""

import numpy as np

from saltus.credit import steps
from saltus.credit.contract import Credit, Weight, method
from saltus.credit.episode_level import episode_term
from saltus.credit.normalisation import normalise
from saltus.records import Episode


@method(source="description", reference="arXiv:2508.09074", signals=("verdict",))
def cpo(group: list[Episode], reward_weight: Weight = 0.0) -> list[Credit]:
    """GRPO on the scores of a judge who saw the group's episodes side by side.

    A = Z(verdict + reward_weight * R)

    At the default `reward_weight` of 0, the environment's rewards play no part.
    """
    lengths, (rewards, magnitudes) = steps.lengths(group), steps.totals(group)
    verdicts = steps.signal(group, "verdict")[lengths.cumsum() - 1]
    magnitudes = np.abs(verdicts) + reward_weight * magnitudes
    scores = normalise(verdicts + reward_weight * rewards, None, magnitudes)
    return steps.split(group, scores.repeat(lengths), base=episode_term(group))
