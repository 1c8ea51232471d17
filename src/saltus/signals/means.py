"""The context that signals and selections are given."""

import logging
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from random import Random
from typing import Any, NoReturn, Protocol

from saltus.errors import SaltusError
from saltus.records import Episode, Task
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
