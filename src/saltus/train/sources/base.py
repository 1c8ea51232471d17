"""The plain source, from which the others inherit."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

from saltus.credit import Assignment
from saltus.credit.keying import Keys
from saltus.declarations import declare
from saltus.evolve.writer import Writer
from saltus.records import Episode
from saltus.rollout import Attempt
from saltus.rollout.arena import Arena
from saltus.rollout.episodes import EmptyBatch
from saltus.seeds import derive
from saltus.train.tasks import Order, Tasks

Memory = dict[str, Any]
"""All that a source must remember, as JSON values. Checkpoints keep it."""
Metrics = Mapping[str, float]
NO_REPLAY = ("replay", "expert")
"""What a source prevents if its episodes take more than a task and a seed to play again."""


@dataclass(frozen=True)
class SourceContext:
    arena: Arena
    order: Order
    """The training tasks, shuffled, without end."""
    tasks: Tasks
    writer: Writer
    instruction: str
    """The recipe's `agent.instruction`."""
    scratch: Path | None = None
    """In training, a file for episodes that the source collects."""
    keys: Keys = ()
    """The recipe's `credit.keys`."""
    imitates_all: bool = False
    """Whether every episode is learned alike: the credit is uniform, and there is no selection."""


@declare(needs=["environment"])
@dataclass
class Source:
    """Fresh episodes: a group for each of the next tasks. A subclass's other parameters are settings."""

    warms_up: ClassVar[bool] = False
    """Whether a teacher's episodes should be drawn in its way too."""
    logged = False
    """Whether they come from a log."""

    supplies: SourceContext

    def attempts(self, update: int, memory: Memory) -> list[Attempt]:
        settings = self.supplies.arena.settings
        return grouped(self.supplies.order, draw(memory, settings.tasks), settings.group_size, update)

    def next_batch(self, update: int, memory: Memory) -> list[Episode]:
        return self.supplies.arena.play(self.attempts(update, memory))

    def observe(self, update: int, episodes: list[Episode], credit: Assignment, memory: Memory) -> Metrics:
        """Hear how the last batch fared. What it returns joins the metrics."""
        return {}

    def held_out(self, attempts: Sequence[Attempt], memory: Memory) -> Sequence[Attempt]:
        """An evaluation's attempts, with what the agent should be given. `memory` must not change."""
        return attempts

    def export(self, run: Path | None) -> None:
        """Called after a run's last test with its folder, and after `saltus eval` with none."""


def draw(memory: Memory, count: int) -> range:
    """The next places in the order of tasks."""
    first = memory.get("tasks_drawn", 0)
    memory["tasks_drawn"] = first + count
    return range(first, first + count)


def count_update(memory: Memory) -> int:
    """Count one, and give the stage's total. A source's `update` counts the earlier stages too."""
    memory["updates"] = memory.get("updates", 0) + 1
    return memory["updates"]


def grouped(order: Order, places: range, size: int, update: int) -> list[Attempt]:
    return [
        Attempt(order[place], derive(order.seed, "reset", place), f"{update}.{at}.{member}", f"{update}.{at}")
        for at, place in enumerate(places)
        for member in range(size)
    ]


def play_late(arena: Arena, attempts: Sequence[Attempt]) -> list[Episode]:
    """A round after the first may be one episode or one task, whose failure should not end the run."""
    try:
        return arena.play(attempts)
    except EmptyBatch as failure:
        return failure.episodes
