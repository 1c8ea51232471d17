"""Means with 95% intervals, for tables that have a row for each seed and a column for each test item."""

from collections.abc import Sequence

from saltus.audit import statistics
from saltus.credit.contract import Floats


def difference(values: Floats, others: Floats) -> list[float]:
    """Return the mean paired difference, and the wider of its bootstrap and its t-interval over seeds."""
    by_seed = (values - others).mean(1)
    low, high = statistics.interval(values - others)
    if len(by_seed) > 2:  # With two seeds, a t-interval is 13 standard errors wide, and says nothing.
        margin = statistics.t_margin(
            by_seed.std(ddof=1) / len(by_seed) ** 0.5, len(by_seed), statistics.LEVEL
        )
        low, high = min(low, by_seed.mean() - margin), max(high, by_seed.mean() + margin)
    return [float(by_seed.mean()), float(low), float(high)]


def points(values: Sequence[float], sign: str = "", scale: float = 100, digits: int = 1) -> str:
    """Write a mean and its interval, by default in percentage points."""
    return "{} ({} to {})".format(*(f"{scale * x:{sign}.{digits}f}" for x in values))
