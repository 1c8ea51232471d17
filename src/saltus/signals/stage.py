"""Computing signals for a batch, and writing them on its steps.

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
    """Each kind is a warning the first time, and a metric in every update that has it."""

    def __init__(self) -> None:
        self._counts, self._said = Counter[str](), set[str]()

    def note(self, kind: str, count: int, why: str) -> None:
        if count:
            self._counts[f"dropped_{kind}"] += count
            if why not in self._said:
                self._said.add(why)
                logging.getLogger("saltus").warning("leaving out %s (dropped_%s in the metrics)", why, kind)

    def take(self) -> dict[str, float]:
        counts, self._counts = self._counts, Counter()
        return dict(counts)


class Scorer(Protocol):
    """A critic, as signals and selections see it."""

    def score(self, episodes: Sequence[Episode]) -> Sequence[Sequence[Any]]: ...


class _NoCritic:
    def score(self, episodes: Sequence[Episode]) -> NoReturn:
        raise SaltusError("only a critic gives this, and there is one only in training")


@dataclass(frozen=True)
class Means:
    """What a signal or a selection may use."""

    arena: Arena
    """Its `engine` is the policy, as it was when it played the batch."""
    judge: Judge
    tasks: Mapping[str, Task]
    update: int = 1
    """Counted within the stage."""
    progress: float = 0.0
    memory: dict[str, Any] = field(default_factory=dict)
    """JSON values, which checkpoints keep."""
    draw: Random = field(default_factory=lambda: Random(0))
    critic: Scorer = field(default_factory=_NoCritic)
    logged: bool = False
    """Whether the episodes come from a log, so that their games cannot be played."""
    dropped: Dropped = field(default_factory=Dropped)

    def verdicts(self, forms: Sequence[Form]) -> list[Answers | None]:
        found = self.judge.fill(forms)
        self.dropped.note("verdicts", found.count(None), "verdicts of the judge that could not be read")
        return found

    def fits(self, episode: Episode) -> bool:
        """Whether it is still within the context, now that it has a hint."""
        longest = max((len(c.prompt + c.reply) for c in calls_of(episode)), default=0)
        too_long = longest > self.arena.engine.context_length
        self.dropped.note("hints", too_long, "hints that do not fit in the context")
        return not too_long


def counting(means: Means, metrics: dict[str, float]) -> Means:
    """Episodes that are played besides the source's are part of a method's budget."""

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
        """Copies of the episodes, with their signals; and metrics. One that a step already has is kept."""
        episodes = list(batch)
        metrics: dict[str, float] = {}
        means = counting(self.means, metrics)
        for name, function in self.functions.items():
            wanted = [
                at for at, episode in enumerate(episodes) if not episode.broken and _lacks(episode, name)
            ]
            try:
                results = function([episodes[at] for at in wanted], means) if wanted else []
                for at, values in zip(wanted, _as_many(results, len(wanted), "episodes"), strict=True):
                    steps = episodes[at].steps
                    pairs = zip(steps, _as_many(values, len(steps), "steps"), strict=True)
                    episodes[at] = replace(episodes[at], steps=tuple(_marked(s, name, v) for s, v in pairs))
            except SaltusError as error:
                raise SaltusError(f"signals.{name}: {error}") from error
            except Exception as error:
                raise SaltusError(f"signals.{name} raised {locate(error)}") from error
            metrics |= _measure(episodes, name)
        return episodes, metrics


def _named(step: Step, name: str) -> dict[str, float]:
    return {key: value for key, value in step.signals.items() if key.partition(".")[0] == name}


def _lacks(episode: Episode, name: str) -> bool:
    return not all(_named(step, name) for step in episode.steps)


def _as_many(values: Any, count: int, what: str) -> list[Any]:
    listed = list(values) if np.iterable(values) else None
    if listed is None or len(listed) != count:
        raise SaltusError(f"it must return an entry for each of {count} {what}, not {values!r:.60}")
    return listed


def _marked(step: Step, name: str, value: Any) -> Step:
    if isinstance(value, Mapping):
        return replace(step, signals={f"{name}.{key}": float(value[key]) for key in value} | {**step.signals})
    if not np.iterable(value):
        return replace(step, signals={name: math.nan if value is None else float(value), **step.signals})
    tokens = map(float, _as_many(value, sum(len(call.reply) for call in step.calls), "tokens"))
    calls = (
        replace(call, signals={**call.signals, name: tuple(itertools.islice(tokens, len(call.reply)))})
        for call in step.calls
    )
    return replace(step, calls=tuple(calls))


def _measure(episodes: Sequence[Episode], name: str) -> dict[str, float]:
    by_episode = [[pair for step in e.steps for pair in _named(step, name).items()] for e in episodes]
    known: dict[str, list[float]] = {}
    for key, value in itertools.chain(*by_episode):
        if math.isfinite(value):
            known.setdefault(key, []).append(value)
    unreadable = sum(not all(math.isfinite(value) for _, value in pairs) for pairs in by_episode)
    return {f"signal_{key}": fmean(values) for key, values in known.items()} | {
        f"unreadable_{name}": unreadable
    }
