"""The contract of an episode source, which is also the default one: fresh on-policy rollouts."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

from saltus.credit import Assignment
from saltus.credit.state_keys import Keys
from saltus.declarations import declare
from saltus.evolve.writer import Writer
from saltus.records import Episode
from saltus.rollout import Attempt
from saltus.rollout.arena import Arena
from saltus.rollout.episodes import EmptyBatch
from saltus.seeds import derive
from saltus.train.tasks import Order, Tasks

Memory = dict[str, Any]
"""A source's state, as JSON values. Checkpoints keep it."""
Metrics = Mapping[str, float]
NO_REPLAY = ("replay", "expert")
"""What a source prevents if a task and a seed are not enough to replay its episodes."""


@dataclass(frozen=True)
class SourceContext:
    """What a source is built with. The source keeps it as `supplies`."""

    arena: Arena
    order: Order
    """The training tasks, shuffled, without end."""
    tasks: Tasks
    writer: Writer
    instruction: str
    """The recipe's `agent.instruction`."""
    scratch: Path | None = None
    """A file in the run folder, for the episodes that the source collects in training."""
    keys: Keys = ()
    """The recipe's `credit.keys`."""
    imitates_all: bool = False
    """Whether the stage is plain behaviour cloning: the credit is uniform, and there is no selection."""
    is_training: bool = False
    """This is false under `saltus eval`, which calls only `held_out` and `export`."""


@declare(needs=["environment"])
@dataclass
class Source:
    """Rolls out a group for each of the next tasks. A subclass's further parameters are its settings."""

    warms_up: ClassVar[bool] = False
    """Whether the warm-up collects its teacher's episodes through this source too."""
    logged = False
    """Whether the episodes come from a log."""

    supplies: SourceContext

    def attempts(self, update: int, memory: Memory) -> list[Attempt]:
        """Plan the update's rollouts. `memory` is the source's state, which checkpoints keep."""
        settings = self.supplies.arena.settings
        return plan_groups(
            self.supplies.order, next_positions(memory, settings.tasks), settings.group_size, update
        )

    def next_batch(self, update: int, memory: Memory) -> list[Episode]:
        """Return the update's episodes, by default by playing `attempts`."""
        return self.supplies.arena.play(self.attempts(update, memory))

    def observe(self, update: int, episodes: list[Episode], credit: Assignment, memory: Memory) -> Metrics:
        """Receive the batch with its advantages, and return metrics to log."""
        return {}

    def held_out(self, attempts: Sequence[Attempt], memory: Memory) -> Sequence[Attempt]:
        """Add to an evaluation's attempts what the agent should be given. `memory` must not change."""
        return attempts

    def export(self, run: Path | None) -> None:
        """Save what was learned, after the last test. `run` is the run folder, or `None` in `saltus eval`."""


def next_positions(memory: Memory, count: int) -> range:
    """Advance the cursor in the order of tasks by `count`, and return the positions that it passed."""
    first = memory.get("tasks_drawn", 0)
    memory["tasks_drawn"] = first + count
    return range(first, first + count)


def count_update(memory: Memory) -> int:
    """Count one update, and return the stage's total. A source's `update` counts earlier stages too."""
    memory["updates"] = memory.get("updates", 0) + 1
    return memory["updates"]


def plan_groups(order: Order, positions: range, size: int, update: int) -> list[Attempt]:
    """Plan a group of `size` rollouts for the task at each position."""
    return [
        Attempt(order[position], derive(order.seed, "reset", position), f"{update}.{i}.{j}", f"{update}.{i}")
        for i, position in enumerate(positions)
        for j in range(size)
    ]


def play_extra_round(arena: Arena, attempts: Sequence[Attempt]) -> list[Episode]:
    """Play a round after the first. It may be one episode or one task, so its failure ends no run."""
    try:
        return arena.play(attempts)
    except EmptyBatch as failure:
        return failure.episodes
