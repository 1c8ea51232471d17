"""A²TGPO: information gains are normalised turn by turn, and scale the clip range."""

import numpy as np

from saltus.credit import steps
from saltus.credit.contract import Credit, Fraction, Weight, method
from saltus.credit.normalisation import sigmoid
from saltus.methods.igpo.credit import standardise, turn_rewards
from saltus.records import Episode


@method(source="vectors", reference="arXiv:2605.06200", signals=("gain",))
def a2tgpo(
    group: list[Episode], alpha: Weight = 0.3, gamma: Fraction = 1.0, clip_range: Fraction = 0.3
) -> list[Credit]:
    """The outcome, plus gains against those of the same turn; a step that gains more is clipped less.

    A_t = Z(R) + alpha * sum_u gamma^(u - t) * z_u / sqrt(T - t), with z = Z(gain; the same turn) and z_T = 0
    Step t's clip widths are multiplied by 1 + clip_range * (2 sigmoid(z_t) - 1).
    """
    lengths, steps_after = steps.lengths(group), steps.remaining(group) - 1
    same_turn = np.where(steps_after > 0, steps.turns(group) + 1, 0)
    scores = standardise(turn_rewards(group), same_turn)
    outcome, gains = scores[steps_after == 0].repeat(lengths), np.where(steps_after > 0, scores, 0)
    future_gains = steps.discount(gains, lengths, gamma) / np.sqrt(np.maximum(steps_after, 1))
    clip_scales = 1 + clip_range * (2 * sigmoid(gains) - 1)
    return steps.split(
        group, outcome + alpha * future_gains, base=outcome, matches=same_turn, clip_scales=clip_scales
    )
