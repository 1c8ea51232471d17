"""Where an update's episodes come from."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from saltus.credit import Assignment
from saltus.records import Episode
from saltus.rollout import Attempt
from saltus.seeds import derive
from saltus.train.tasks import Order


class Source(Protocol):
    """All that a source must remember goes into `state`, as JSON values, which checkpoints keep."""

    def next_batch(self, update: int, state: dict[str, Any]) -> list[Episode]: ...

    def observe(self, episodes: list[Episode], credit: Assignment, state: dict[str, Any]) -> None:
        """Hear how the last batch fared."""


class Plays(Protocol):
    def play(self, attempts: Sequence[Attempt]) -> list[Episode]: ...


@dataclass(frozen=True)
class Rollouts:
    """Fresh episodes: a group for each of the next tasks."""

    arena: Plays
    order: Order
    tasks: int
    group_size: int

    def next_batch(self, update: int, state: dict[str, Any]) -> list[Episode]:
        first = state.get("tasks_drawn", 0)
        state["tasks_drawn"] = first + self.tasks
        attempts = [
            Attempt(
                self.order[place],
                derive(self.order.seed, "reset", place),
                f"{update}.{group}.{member}",
                f"{update}.{group}",
            )
            for group, place in enumerate(range(first, first + self.tasks))
            for member in range(self.group_size)
        ]
        return self.arena.play(attempts)

    def observe(self, episodes: list[Episode], credit: Assignment, state: dict[str, Any]) -> None:
        """The order of tasks does not depend on results."""
