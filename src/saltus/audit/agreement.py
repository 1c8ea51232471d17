"""How well estimated credit agrees with the truth. Each group gives a few sums, which a bootstrap redraws."""

from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from saltus.audit.policies import Gradient
from saltus.audit.statistics import LEVEL, margin, middle, redraws
from saltus.audit.truth import Truth
from saltus.credit import Credit
from saltus.credit.contract import Floats
from saltus.records import Episode

Sums = dict[str, float]
NEGLIGIBLE = 1e-9
FEWEST_GROUPS = 8


class Yardstick:
    """One group's truth, ready to hold any credit against."""

    def __init__(self, group: Sequence[Episode], truth: Truth, gradient: Gradient) -> None:
        self.truth, self.gradient = truth, gradient
        self._ends = np.cumsum([len(episode.steps) for episode in group])[:-1]
        self.best, self.longer = (gradient(self.as_credit(v)) for v in (truth.advantages, truth.lengthening))

    def as_credit(self, values: Floats) -> list[Credit]:
        return list(map(Credit, np.split(values, self._ends)))

    def sums(self, credits: Sequence[Credit]) -> Sums:
        """With x for the estimate and y for the truth; g, t and l are gradients: estimated, true, longer."""
        x, y = np.concatenate([credit.advantages for credit in credits]), self.truth.advantages
        ours, true, longer = self.gradient(credits), self.best, self.longer
        matches = [credit.matches for credit in credits if credit.matches is not None]
        counts = np.unique(np.concatenate(matches), return_counts=True)[1] if matches else np.zeros(0)
        decided = np.abs(y) > NEGLIGIBLE
        signs = np.sign(x) * (np.abs(x) > NEGLIGIBLE) * np.sign(y)
        sums = {"n": len(x), "x": x.sum(), "y": y.sum(), "xx": x @ x, "xy": x @ y, "yy": y @ y}
        sums |= {"decided": decided.sum(), "signs": signs[decided].sum(), "matched": counts[counts > 1].sum()}
        sums |= {"gg": ours @ ours, "gt": ours @ true, "tt": true @ true}
        sums |= {"gl": ours @ longer, "tl": true @ longer, "ll": longer @ longer}
        return {name: float(value) for name, value in sums.items()}


def _ratio(above: Floats, below: Floats) -> Floats:
    """0 where there is nothing to divide by: credit that is all 0 agrees with nothing."""
    return np.divide(above, below, out=np.zeros_like(above), where=below > 1e-30)


def measures(by_group: Sequence[Sums]) -> dict[str, Floats]:
    """Each measure on the groups as they are, then on each redraw. All methods get the same redraws."""
    count = len(by_group)
    draws = redraws(count, np.random.default_rng(0))
    totals = np.vstack([np.ones(count), draws]) @ np.array([list(sums.values()) for sums in by_group])
    s = dict(zip(by_group[0], totals.T, strict=True))
    spreads = (s["xx"] - s["x"] ** 2 / s["n"]) * (s["yy"] - s["y"] ** 2 / s["n"])
    return {
        "correlation": _ratio(s["xy"] - s["x"] * s["y"] / s["n"], np.sqrt(spreads.clip(0))),
        "sign_agreement": (1 + _ratio(s["signs"], s["decided"])) / 2,
        "gradient_cosine": _ratio(s["gt"], np.sqrt(s["gg"] * s["tt"])),
        "matched": s["matched"] / s["n"],
        # What is left of the estimate once its part along the truth is taken out, against "longer".
        "length_bias": _ratio(s["gl"] - _ratio(s["gt"], s["tt"]) * s["tl"], np.sqrt(s["gg"] * s["ll"])),
    }


def is_positive(values: Floats, groups: int, level: float = LEVEL) -> bool:
    """Beyond the noise. A bootstrap over few groups is too confident, so Student's test must agree."""
    error = values[1:].std() * (groups / (groups - 1)) ** 0.5 if groups >= FEWEST_GROUPS else np.inf
    return bool(min(middle(values[1:], level)[0], values[0] - margin(error, groups, level)) > NEGLIGIBLE)


def level_with(best: str, cosines: Mapping[str, Floats], groups: int) -> Iterator[str]:
    """The methods that the best does not beat beyond the noise, group for group."""
    level, others = LEVEL / max(1, len(cosines) - 1), (name for name in cosines if name != best)
    return (name for name in others if not is_positive(cosines[best] - cosines[name], groups, level))


def sampling_error(yardstick: Yardstick) -> Sums:
    """Half the difference between the two halves is as large as the error of the whole."""
    assert yardstick.truth.halves
    return yardstick.sums(yardstick.as_credit(np.subtract(*yardstick.truth.halves) / 2))
