"""Methods that go by what a model says of each step. `saltus.signals` computes their inputs."""

import numpy as np

from saltus.credit import steps
from saltus.credit.contract import Credit, Floats, Fraction, Ints, Positive, Weight, method
from saltus.credit.episode_level import episode_term
from saltus.credit.pooling import GUARD, normalise
from saltus.records import Episode


def _z(values: Floats, sets: Ints | None) -> Floats:
    """Z as IGPO's code has it."""
    return normalise(values, sets, population=True, floor=1e-8)


def _gains_then_outcome(group: list[Episode]) -> Floats:
    outcomes = steps.totals(group)[0].repeat(steps.lengths(group))
    return np.where(steps.left(group) == 1, outcomes, steps.signal(group, "gain"))


def _sigmoid(values: Floats) -> Floats:
    return (1 + np.tanh(values / 2)) / 2


@method(source="description", reference="arXiv:2510.14967", signals=("gain",))
def igpo(group: list[Episode], gamma: Fraction = 1.0, together: bool = True) -> list[Credit]:
    """How much likelier this step and the later ones made the right answer, plus the outcome.

    A_t = sum_u gamma^(u - t) * Z(x_u), where x is the gain, and at the last step R
    Gains and outcomes are normalised `together`, or each kind alone.
    """
    kinds = None if together else (steps.left(group) > 1).astype(np.intp)
    scores = _z(_gains_then_outcome(group), kinds)
    return steps.split(group, steps.discount(scores, steps.lengths(group), gamma), base=episode_term(group))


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


@method(source="description", reference="github.com/kfq20/InfoPO", signals=("feedback",))
def infopo(group: list[Episode], beta: Weight = 0.1, temperature: Positive = 0.05) -> list[Credit]:
    """GRPO, plus how much the step's feedback changed the next reply, most of all where rewards tie.

    A_t = Z(R) + beta * sigmoid(-sd R / temperature) * Z(feedback_t / L_t; the tokens that have one)
    """
    tokens, base = steps.tokens(group, "infopo"), episode_term(group)
    shares, scores = steps.signal(group, "feedback") / tokens, np.zeros(len(tokens))
    if len(rows := np.arange(len(tokens)).repeat(tokens * (shares != 0))):
        scores[rows] = normalise(shares[rows])
    gate = _sigmoid(-steps.totals(group)[0].std(ddof=len(group) > 1) / temperature)
    return steps.split(group, base + beta * gate * scores, base=base)


INFLUENCE = ("influence.informed", "influence.misled", "influence.sources", "influence.error")


@method(source="description", reference="arXiv:2608.24588", signals=INFLUENCE)
def iapo(group: list[Episode], clip: Weight = 0.25, beta: Weight = 0.05) -> list[Credit]:
    """GRPO's advantage, routed to the steps that later ones built on, or that were wrong.

    A_t = Z(R) * w_t. For a loss w = m(bad), and for a gain w ~ m(good) * exp(-beta * bad), where
    good = ln(1 + informed + sources), bad = ln(1 + error * (1 + misled + sources)), m(x) ~ exp(clip(Z(x)))
    Statistics are over the episode's tokens, and ~ scales to a mean of 1.
    """
    informed, misled, sources, error = (steps.signal(group, name) for name in INFLUENCE)
    tokens, owners = steps.tokens(group, "iapo"), steps.owners(group)

    def mean(values: Floats) -> Floats:
        return (np.bincount(owners, tokens * values) / np.bincount(owners, tokens))[owners]

    def bounded(values: Floats) -> Floats:
        centred = values - mean(values)
        return np.exp(np.clip(centred / (np.sqrt(mean(centred**2)) + GUARD), -clip, clip))

    good, bad = np.log1p(informed + sources), np.log1p(error * (1 + misled + sources))
    base = episode_term(group)
    weights = np.where(base > 0, bounded(good) * np.exp(-beta * bad), bounded(bad))
    return steps.split(group, base * weights / mean(weights), base=base)


@method(source="description", reference="arXiv:2508.09074", signals=("verdict",))
def cpo(group: list[Episode], reward_weight: Weight = 0.0) -> list[Credit]:
    """GRPO on the scores of a judge who saw the group's episodes side by side.

    A = Z(verdict + reward_weight * R)
    """
    lengths, (rewards, magnitudes) = steps.lengths(group), steps.totals(group)
    verdicts = steps.signal(group, "verdict")[lengths.cumsum() - 1]
    magnitudes = np.abs(verdicts) + reward_weight * magnitudes
    scores = normalise(verdicts + reward_weight * rewards, None, magnitudes)
    return steps.split(group, scores.repeat(lengths), base=episode_term(group))
