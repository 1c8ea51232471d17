"""How far results can be trusted. A table of wins has a row for each seed and a column for each test task."""

import numpy as np
from numpy.typing import NDArray
from scipy import stats

from saltus.credit.contract import Floats

RESAMPLES = 4000
LEVEL = 0.05


def redraws(count: int, draw: np.random.Generator) -> NDArray[np.int64]:
    """For each resample, how often each of `count` items is drawn."""
    return draw.multinomial(count, np.full(count, 1 / count), RESAMPLES)


def middle(values: Floats, level: float = LEVEL) -> tuple[float, float]:
    low, high = np.quantile(values, [level / 2, 1 - level / 2])
    return float(low), float(high)


def margin(error: float, count: int, level: float) -> float:
    """Student's, for a mean of `count` with that standard error."""
    return float(stats.t.ppf(1 - level / 2, count - 1) * error)


def interval(wins: Floats, level: float = LEVEL) -> tuple[float, float]:
    """A bootstrap interval for the mean, drawing both seeds and tasks anew. NaN entries do not count."""
    draw, known = np.random.default_rng(0), ~np.isnan(wins)
    seeds, tasks = (redraws(count, draw) for count in wins.shape)
    totals, counts = (((seeds @ own) * tasks).sum(1) for own in (np.nan_to_num(wins), known.astype(float)))
    return middle(totals[counts > 0] / counts[counts > 0], level)


def beats(wins: Floats, others: Floats, level: float) -> bool:
    """Whether the first variant is ahead of the second beyond the noise, seed for seed and task for task.

    A bootstrap over a handful of seeds is too confident, so Student's paired test must agree.
    """
    leads = wins - others
    if len(leads) < 2 or np.isnan(leads).all(1).any():
        return False
    by_seed = np.nanmean(leads, axis=1)
    error = by_seed.std(ddof=1) / len(by_seed) ** 0.5
    return bool(by_seed.mean() > margin(error, len(by_seed), level)) and interval(leads, level)[0] > 0
