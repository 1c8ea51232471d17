"""Normalising values within sets, and the statistics behind that.

`sets` gives each value the id of its set, counted from 0. One call handles all the sets, and returns an entry
for each value. Values that share an id in `copies` belong to one step that several branches hold: they count
once, with their mean.
"""

import numpy as np
from numpy.typing import NDArray

from saltus.credit.contract import Floats, Ints

EPSILON = 1e-6  # Added to a standard deviation before dividing by it.

# Rewards have often been through float32, so it is float32's rounding that must not count as a difference.
ROUNDING = 4 * float(np.finfo(np.float32).eps)


def shares(values: Floats | Ints, copies: Ints | None) -> Floats:
    """Return each value's weight, which is 1 / n if it is one of n copies."""
    return np.ones(len(values)) if copies is None else 1 / np.bincount(copies)[copies]


def mean(values: Floats, sets: Ints, copies: Ints | None = None) -> Floats:
    """Return the mean of each value's set."""
    weights = shares(values, copies)
    return np.bincount(sets, values * weights)[sets] / np.bincount(sets, weights)[sets]


def highest(values: Floats, sets: Ints) -> Floats:
    """Return the maximum of each value's set."""
    maxima = np.full(sets.max(initial=0) + 1, -np.inf)
    np.maximum.at(maxima, sets, values)
    return maxima[sets]


def spread(values: Floats, sets: Ints) -> Floats:
    """Return the range of each value's set."""
    return highest(values, sets) + highest(-values, sets)


def tied(values: Floats, sets: Ints, magnitudes: Floats) -> NDArray[np.bool_]:
    """Say of each value whether its set differs by no more than rounding error.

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
    eps: float = EPSILON,
    floor: float = 0.0,
    copies: Ints | None = None,
) -> Floats:
    """Compute (x - mean) / (sd + eps) within each set. Ties and lone values get exactly 0.

    By default all values are one set, and each is its own magnitude (see `tied`). The standard deviation
    divides by n - 1, or with `population` by n. `floor` is added to the variance.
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
    return centred / (np.sqrt(variance + floor)[sets] + eps)


def sigmoid(values: Floats) -> Floats:
    """Squash scores into (0, 1). This form cannot overflow."""
    return (1 + np.tanh(values / 2)) / 2
