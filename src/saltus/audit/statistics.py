"""Bootstrap intervals and paired tests. A table of wins is indexed by seed and by test task."""

import numpy as np
from numpy.typing import NDArray
from scipy import stats

from saltus.credit.contract import Floats

RESAMPLES = 4000
LEVEL = 0.05


def resamples(count: int, rng: np.random.Generator) -> NDArray[np.int64]:
    """For each resample, how often each of `count` items is drawn."""
    return rng.multinomial(count, np.full(count, 1 / count), RESAMPLES)


def percentile_interval(values: Floats, level: float = LEVEL) -> tuple[float, float]:
    low, high = np.quantile(values, [level / 2, 1 - level / 2])
    return float(low), float(high)


def t_margin(error: float, count: int, level: float) -> float:
    """The half-width of Student's t interval, for a mean of `count` values with that standard error."""
    return float(stats.t.ppf(1 - level / 2, count - 1) * error)


def interval(wins: Floats, level: float = LEVEL) -> tuple[float, float]:
    """A bootstrap interval for the mean, resampling both seeds and tasks. NaN entries do not count."""
    rng, known = np.random.default_rng(0), ~np.isnan(wins)
    seeds, tasks = (resamples(count, rng) for count in wins.shape)
    totals, counts = (
        ((seeds @ table) * tasks).sum(1) for table in (np.nan_to_num(wins), known.astype(float))
    )
    return percentile_interval(totals[counts > 0] / counts[counts > 0], level)


def beats(wins: Floats, others: Floats, level: float) -> bool:
    """Whether the first variant is significantly ahead of the second, paired by seed and by task.

    A bootstrap over a handful of seeds is too confident, so Student's paired test must agree.
    """
    differences = wins - others
    if len(differences) < 2 or np.isnan(differences).all(1).any():
        return False
    by_seed = np.nanmean(differences, axis=1)
    error = by_seed.std(ddof=1) / len(by_seed) ** 0.5
    return bool(by_seed.mean() > t_margin(error, len(by_seed), level)) and interval(differences, level)[0] > 0
