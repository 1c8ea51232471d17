"""How well estimated credit agrees with the truth. Groups give sums, which a bootstrap resamples."""

from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from saltus.audit.policies import Gradient
from saltus.audit.statistics import LEVEL, percentile_interval, resamples, t_margin
from saltus.audit.truth import Truth
from saltus.credit import Credit
from saltus.credit.contract import Floats
from saltus.records import Episode

Sums = dict[str, float]
NEGLIGIBLE = 1e-9
MIN_GROUPS = 8


class GroupTruth:
    """One group's true advantages and their gradients, to compare any estimator's credit with."""

    def __init__(self, group: Sequence[Episode], truth: Truth, gradient: Gradient) -> None:
        self.truth, self.gradient = truth, gradient
        self._ends = np.cumsum([len(episode.steps) for episode in group])[:-1]
        self.true_gradient, self.length_gradient = (
            gradient(self.as_credit(v)) for v in (truth.advantages, truth.lengthening)
        )

    def as_credit(self, values: Floats) -> list[Credit]:
        return list(map(Credit, np.split(values, self._ends)))

    def sums(self, credits: Sequence[Credit]) -> Sums:
        """Sums of products of x, the estimate, and y, the truth; and of the estimated, true and length
        gradients g, t and l.
        """
        x, y = np.concatenate([credit.advantages for credit in credits]), self.truth.advantages
        estimated, true, longer = self.gradient(credits), self.true_gradient, self.length_gradient
        matches = [credit.matches for credit in credits if credit.matches is not None]
        counts = np.unique(np.concatenate(matches), return_counts=True)[1] if matches else np.zeros(0)
        decided = np.abs(y) > NEGLIGIBLE
        signs = np.sign(x) * (np.abs(x) > NEGLIGIBLE) * np.sign(y)
        sums = {"n": len(x), "x": x.sum(), "y": y.sum(), "xx": x @ x, "xy": x @ y, "yy": y @ y}
        sums |= {"decided": decided.sum(), "signs": signs[decided].sum(), "matched": counts[counts > 1].sum()}
        sums |= {"gg": estimated @ estimated, "gt": estimated @ true, "tt": true @ true}
        sums |= {"gl": estimated @ longer, "tl": true @ longer, "ll": longer @ longer}
        return {name: float(value) for name, value in sums.items()}


def _ratio(numerator: Floats, denominator: Floats) -> Floats:
    """A quotient that is 0 where the denominator is, since credit that is all 0 agrees with nothing."""
    return np.divide(numerator, denominator, out=np.zeros_like(numerator), where=denominator > 1e-30)


def measures(by_group: Sequence[Sums]) -> dict[str, Floats]:
    """Each measure on the groups as they are, then on each resample, which all estimators share."""
    count = len(by_group)
    weights = resamples(count, np.random.default_rng(0))
    totals = np.vstack([np.ones(count), weights]) @ np.array([list(sums.values()) for sums in by_group])
    s = dict(zip(by_group[0], totals.T, strict=True))
    variances = (s["xx"] - s["x"] ** 2 / s["n"]) * (s["yy"] - s["y"] ** 2 / s["n"])
    return {
        "correlation": _ratio(s["xy"] - s["x"] * s["y"] / s["n"], np.sqrt(variances.clip(0))),
        "sign_agreement": (1 + _ratio(s["signs"], s["decided"])) / 2,
        "gradient_cosine": _ratio(s["gt"], np.sqrt(s["gg"] * s["tt"])),
        "matched": s["matched"] / s["n"],
        # The estimate's component orthogonal to the truth, against the direction of longer episodes.
        "length_bias": _ratio(s["gl"] - _ratio(s["gt"], s["tt"]) * s["tl"], np.sqrt(s["gg"] * s["ll"])),
    }


def is_positive(values: Floats, groups: int, level: float = LEVEL) -> bool:
    """Whether a measure is significantly above 0, by both the bootstrap and Student's t-test.

    A bootstrap over few groups is too confident alone.
    """
    error = values[1:].std() * (groups / (groups - 1)) ** 0.5 if groups >= MIN_GROUPS else np.inf
    return bool(
        min(percentile_interval(values[1:], level)[0], values[0] - t_margin(error, groups, level))
        > NEGLIGIBLE
    )


def tied_with(best: str, cosines: Mapping[str, Floats], groups: int) -> Iterator[str]:
    """The estimators that the best does not beat significantly, paired by group."""
    level, others = LEVEL / max(1, len(cosines) - 1), (name for name in cosines if name != best)
    return (name for name in others if not is_positive(cosines[best] - cosines[name], groups, level))


def sampling_error(group_truth: GroupTruth) -> Sums:
    """The sums for a sampled truth's error, which is as large as half the difference of its two halves."""
    assert group_truth.truth.halves
    return group_truth.sums(group_truth.as_credit(np.subtract(*group_truth.truth.halves) / 2))
