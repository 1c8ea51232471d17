"""The metrics of the LaMP benchmark. They are pooled over queries, not averaged by user."""

import math
from collections.abc import Callable, Sequence

import numpy as np
from numpy.typing import NDArray

from saltus.adapt.rouge import rouge_1, rouge_l, words_of
from saltus.adapt.users.tasks import UserTask

Metric = Callable[[NDArray[np.intp]], float]
"""A metric over the queries at some indices, so that it can be bootstrapped."""


def measures(task: UserTask, replies: Sequence[str], golds: Sequence[str]) -> dict[str, Metric]:
    """The task's two metrics, with the main one first."""
    if task.kind == "text":
        words = [[words_of(text, ascii_only=bool(task.output)) for text in side] for side in (replies, golds)]
        return {"ROUGE-1": _mean(list(map(rouge_1, *words))), "ROUGE-L": _mean(list(map(rouge_l, *words)))}
    if task.kind == "rating":
        errors = np.array(list(map(_rating_error, replies, map(float, golds))))
        return {
            "MAE": _mean(errors.tolist()),
            "RMSE": lambda indices: math.sqrt(np.mean(errors[indices] ** 2)),
        }
    labels = task.labels or sorted(set(golds))
    predicted, actual = (
        np.array([[text.strip() == label for label in labels] for text in side]) for side in (replies, golds)
    )

    def macro_f1(indices: NDArray[np.intp]) -> float:
        return float(
            np.mean(
                2
                * (predicted & actual)[indices].sum(0)
                / (predicted[indices].sum(0) + actual[indices].sum(0)).clip(1)
            )
        )

    return {"accuracy": _mean((predicted & actual).any(1).tolist()), "macro-F1": macro_f1}


def _mean(values: Sequence[float]) -> Metric:
    array = np.array(values, float)
    return lambda indices: float(array[indices].mean())


def _rating_error(reply: str, gold: float) -> float:
    """The absolute error. A reply that is no number counts as the farthest rating."""
    try:
        error = abs(float(reply) - gold)
    except ValueError:
        error = math.nan
    return error if math.isfinite(error) else max(gold - 1, 5 - gold)
