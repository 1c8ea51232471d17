"""Statistics over sets of values. `sets` gives each value the id of its set, counted from 0.

One call handles all the sets at once, so that a method costs no NumPy call per set. Values that share an id
in `copies` are of one step that several branches hold: they count once, with their mean.
"""

import numpy as np
from numpy.typing import NDArray

from saltus.credit.contract import Floats, Ints

GUARD = 1e-6  # Added to a standard deviation before dividing by it.

# Rewards have often been through float32, so it is float32's rounding that must not count as a difference.
ROUNDING = 4 * float(np.finfo(np.float32).eps)


def shares(values: Floats | Ints, copies: Ints | None) -> Floats:
    """What each value counts for."""
    return np.ones(len(values)) if copies is None else 1 / np.bincount(copies)[copies]


def mean(values: Floats, sets: Ints, copies: Ints | None = None) -> Floats:
    """For each value, the mean of its set."""
    weights = shares(values, copies)
    return np.bincount(sets, values * weights)[sets] / np.bincount(sets, weights)[sets]


def highest(values: Floats, sets: Ints) -> Floats:
    """For each value, the highest of its set."""
    found = np.full(sets.max(initial=0) + 1, -np.inf)
    np.maximum.at(found, sets, values)
    return found[sets]


def spread(values: Floats, sets: Ints) -> Floats:
    """For each value, the range of its set."""
    return highest(values, sets) + highest(-values, sets)


def tied(values: Floats, sets: Ints, magnitudes: Floats) -> NDArray[np.bool_]:
    """For each value, whether its set differs by no more than rounding.

    A value's magnitude is the sum of the absolute terms that made it. That bounds its rounding error,
    which the value itself does not when terms cancel, as in 0.1 + 0.2 - 0.3.
    """
    return spread(values, sets) <= ROUNDING * highest(magnitudes, sets)


def normalise(
    values: Floats,
    sets: Ints | None = None,
    magnitudes: Floats | None = None,
    *,
    divide_by_std: bool = True,
    population: bool = False,
    guard: float = GUARD,
    floor: float = 0.0,
    copies: Ints | None = None,
) -> Floats:
    """(x - mean) / (deviation + guard) within each set. Ties and lone values get exactly 0.

    By default all values are one set, and each is its own magnitude. The deviation is the sample's, with
    n - 1, unless `population`. `floor` is added to its variance.
    """
    sets = np.zeros(len(values), np.intp) if sets is None else sets
    magnitudes = np.abs(values) if magnitudes is None else magnitudes
    values = values if copies is None else mean(values, copies)
    centred, weights = values - mean(values, sets, copies), shares(values, copies)
    centred[tied(values, sets, magnitudes)] = 0
    if not divide_by_std:
        return centred
    counts = np.maximum(np.bincount(sets, weights) - (not population), 1)
    variance = np.bincount(sets, weights * centred**2) / counts
    return centred / (np.sqrt(variance + floor)[sets] + guard)
