"""Computes the signals of a batch, and writes them on its steps.

A signal is a function `f(episodes, means, **settings)`. For each episode it returns a list with an entry for
each step: a number, a dictionary of numbers, or a list with a number for each token of the step's replies.
"""

import itertools
import logging
import math
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from random import Random
from statistics import fmean
from typing import Any, NoReturn, Protocol

import numpy as np

from saltus.errors import SaltusError, locate
from saltus.records import Episode, Step, Task
from saltus.rollout import Arena
from saltus.rollout.played import calls_of
from saltus.signals.judges import Answers, Form, Judge


class Dropped:
    """Counts the data that is left out of training. Each reason warns once, and is a metric every time."""

    def __init__(self) -> None:
        self._counts, self._warned = Counter[str](), set[str]()

    def note(self, kind: str, count: int, reason: str) -> None:
        if count:
            self._counts[f"dropped_{kind}"] += count
            if reason not in self._warned:
                self._warned.add(reason)
                logging.getLogger("saltus").warning(
                    "leaving out %s (dropped_%s in the metrics)", reason, kind
                )

    def take(self) -> dict[str, float]:
        counts, self._counts = self._counts, Counter()
        return dict(counts)


class Scorer(Protocol):
    """Signals and selections see this much of a critic."""

    def score(self, episodes: Sequence[Episode]) -> Sequence[Sequence[Any]]: ...


class _NoCritic:
    def score(self, episodes: Sequence[Episode]) -> NoReturn:
        raise SaltusError("this needs a critic, and a critic exists only during training")


@dataclass(frozen=True)
class Means:
    """The context of a signal or a selection: the policy, the judge, the tasks, an rng, and saved state."""

    arena: Arena
    """The arena runs rollouts. Its `engine` is the policy, as it was when it played the batch."""
    judge: Judge
    tasks: Mapping[str, Task]
    update: int = 1
    """The number of the update, counted from 1 within the stage."""
    progress: float = 0.0
    memory: dict[str, Any] = field(default_factory=dict)
    """State that lasts between updates, as JSON values. Checkpoints keep it."""
    draw: Random = field(default_factory=lambda: Random(0))
    """A random number generator, which is seeded anew for each update."""
    critic: Scorer = field(default_factory=_NoCritic)
    logged: bool = False
    """If this is true, the episodes come from a log, so their tasks cannot be played."""
    dropped: Dropped = field(default_factory=Dropped)

    def verdicts(self, forms: Sequence[Form]) -> list[Answers | None]:
        """Ask the judge, and count the verdicts that cannot be read."""
        verdicts = self.judge.fill(forms)
        self.dropped.note("verdicts", verdicts.count(None), "verdicts of the judge that could not be read")
        return verdicts

    def fits(self, episode: Episode) -> bool:
        """Say whether an episode with a hint in its prompts still fits the context, and count it if not."""
        longest = max((len(call.prompt + call.reply) for call in calls_of(episode)), default=0)
        too_long = longest > self.arena.engine.context_length
        self.dropped.note("hints", too_long, "hints that do not fit in the context")
        return not too_long


def counting(means: Means, metrics: dict[str, float]) -> Means:
    """Return means that count the episodes they play in `metrics["replays"]`, as part of a method's cost."""

    def count(done: int, total: int) -> None:
        metrics["replays"] = metrics.get("replays", 0) + bool(done)
        means.arena.on_progress(done, total)

    return replace(means, arena=replace(means.arena, on_progress=count))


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
