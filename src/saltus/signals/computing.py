"""Computes the signals of a batch, and writes them on its steps.

A signal is a function `f(episodes, means, **settings)`. For each episode it returns a list with an entry for
each step: a number, a dictionary of numbers, or a list with a number for each token of the step's replies.
"""

import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from statistics import fmean
from typing import Any

import numpy as np

from saltus.errors import SaltusError, locate
from saltus.records import Episode, Step
from saltus.signals.means import Means, counting

Signal = Callable[[list[Episode], Means], Sequence[Sequence[Any]]]


@dataclass(frozen=True)
class Signals:
    functions: Mapping[str, Signal]
    means: Means

    def __call__(self, batch: Sequence[Episode]) -> tuple[list[Episode], dict[str, float]]:
        """Return the episodes with their signals, and metrics. A signal that a step already has is kept."""
        episodes = list(batch)
        metrics: dict[str, float] = {}
        means = counting(self.means, metrics)
        for name, function in self.functions.items():
            missing = [i for i, episode in enumerate(episodes) if _lacks(episode, name)]
            try:
                results = function([episodes[i] for i in missing], means) if missing else []
                for i, values in zip(missing, _exactly(results, len(missing), "episodes"), strict=True):
                    steps = episodes[i].steps
                    pairs = zip(steps, _exactly(values, len(steps), "steps"), strict=True)
                    annotated = tuple(_with_signal(step, name, value) for step, value in pairs)
                    episodes[i] = replace(episodes[i], steps=annotated)
            except SaltusError as error:
                raise SaltusError(f"signals.{name}: {error}") from error
            except Exception as error:
                raise SaltusError(f"signals.{name} raised {locate(error)}") from error
            metrics |= _metrics(episodes, name)
        return episodes, metrics


def _values_of(step: Step, name: str) -> dict[str, float]:
    return {key: value for key, value in step.signals.items() if key.partition(".")[0] == name}


def _lacks(episode: Episode, name: str) -> bool:
    return not episode.broken and not all(_values_of(step, name) for step in episode.steps)


def _exactly(values: Any, count: int, what: str) -> list[Any]:
    listed = list(values) if np.iterable(values) else None
    if listed is None or len(listed) != count:
        raise SaltusError(f"it must return an entry for each of {count} {what}, not {values!r:.60}")
    return listed


def _with_signal(step: Step, name: str, value: Any) -> Step:
    if isinstance(value, Mapping):
        return replace(step, signals={f"{name}.{key}": float(value[key]) for key in value} | {**step.signals})
    if not np.iterable(value):
        return replace(step, signals={name: math.nan if value is None else float(value), **step.signals})
    tokens = map(float, _exactly(value, sum(len(call.reply) for call in step.calls), "tokens"))
    calls = (
        replace(call, signals={**call.signals, name: tuple(itertools.islice(tokens, len(call.reply)))})
        for call in step.calls
    )
    return replace(step, calls=tuple(calls))


def _metrics(episodes: Sequence[Episode], name: str) -> dict[str, float]:
    by_episode = [[pair for step in e.steps for pair in _values_of(step, name).items()] for e in episodes]
    finite: dict[str, list[float]] = {}
    for key, value in itertools.chain(*by_episode):
        if math.isfinite(value):
            finite.setdefault(key, []).append(value)
    unreadable = sum(not all(math.isfinite(value) for _, value in pairs) for pairs in by_episode)
    averages = {f"signal_{key}": fmean(values) for key, values in finite.items()}
    return averages | {f"unreadable_{name}": unreadable}
