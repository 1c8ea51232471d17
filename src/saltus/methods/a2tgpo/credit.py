"""The advantage estimator of the method `a2tgpo`."""

import numpy as np

from saltus.credit import steps
from saltus.credit.by_signals import _sigmoid
from saltus.credit.contract import Credit, Fraction, Weight, method
from saltus.methods.igpo.credit import _gains_then_outcome, _z
from saltus.records import Episode


@method(source="vectors", reference="arXiv:2605.06200", signals=("gain",))
def a2tgpo(
    group: list[Episode], alpha: Weight = 0.3, gamma: Fraction = 1.0, clip_range: Fraction = 0.3
) -> list[Credit]:
    """The outcome, plus gains against those of the same turn; a step that gains more is clipped less.

    A_t = Z(R) + alpha * sum_u gamma^(u - t) * z_u / sqrt(T - t), with z = Z(gain; the same turn) and z_T = 0
    Step t's clip widths are multiplied by 1 + clip_range * (2 sigmoid(z_t) - 1).
    """
    lengths, later = steps.lengths(group), steps.left(group) - 1
    same_turn = np.where(later > 0, steps.turns(group) + 1, 0)
    scores = _z(_gains_then_outcome(group), same_turn)
    outcome, gains = scores[later == 0].repeat(lengths), np.where(later > 0, scores, 0)
    ahead = steps.discount(gains, lengths, gamma) / np.sqrt(np.maximum(later, 1))
    widths = 1 + clip_range * (2 * _sigmoid(gains) - 1)
    return steps.split(group, outcome + alpha * ahead, base=outcome, matches=same_turn, clip_scales=widths)
