"""LaMP's measures. They are pooled over queries, not averaged by user."""

import math
from collections.abc import Callable, Sequence

import numpy as np
from numpy.typing import NDArray

from saltus.adapt.rouge import rouge_1, rouge_l, words_of
from saltus.adapt.users.tasks import UserTask

Measure = Callable[[NDArray[np.intp]], float]
"""Over the queries at some places."""


def measures(task: UserTask, replies: Sequence[str], golds: Sequence[str]) -> dict[str, Measure]:
    """The task's two, with the main one first."""
    if task.kind == "text":
        words = [[words_of(text, ascii_only=bool(task.output)) for text in side] for side in (replies, golds)]
        return {"ROUGE-1": _mean(list(map(rouge_1, *words))), "ROUGE-L": _mean(list(map(rouge_l, *words)))}
    if task.kind == "rating":
        errors = np.array(list(map(_rating_error, replies, map(float, golds))))
        return {"MAE": _mean(errors.tolist()), "RMSE": lambda at: math.sqrt(np.mean(errors[at] ** 2))}
    labels = task.labels or sorted(set(golds))
    said, meant = (
        np.array([[text.strip() == own for own in labels] for text in side]) for side in (replies, golds)
    )

    def macro_f1(at: NDArray[np.intp]) -> float:
        return float(np.mean(2 * (said & meant)[at].sum(0) / (said[at].sum(0) + meant[at].sum(0)).clip(1)))

    return {"accuracy": _mean((said & meant).any(1).tolist()), "macro-F1": macro_f1}


def _mean(values: Sequence[float]) -> Measure:
    table = np.array(values, float)
    return lambda at: float(table[at].mean())


def _rating_error(reply: str, gold: float) -> float:
    """A reply that is no number counts as the farthest rating."""
    try:
        error = abs(float(reply) - gold)
    except ValueError:
        error = math.nan
    return error if math.isfinite(error) else max(gold - 1, 5 - gold)
