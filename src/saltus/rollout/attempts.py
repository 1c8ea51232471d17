"""Episodes that are yet to be played."""

import itertools
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from saltus.records import Episode, Place, Task
from saltus.rollout.trails import Trail
from saltus.seeds import derive, wide


@dataclass(frozen=True, slots=True)
class Fork:
    """A fork is a replay: the agent and the environment go through the parent's first steps again."""

    parent: Episode
    step: int
    """The first step whose outcome is drawn anew."""
    same_action: bool = False
    """Whether that step repeats the parent's action, so that only the environment's answer is new."""
    turns: int | None = None
    """Stop after this many steps from there."""
    call: int = 0
    token: int = 0
    """Within that step, the first token to be drawn anew."""
    earlier: "Fork | None" = None
    """If the parent is itself a branch, the fork that it came from, which is at this step or before."""
    trail: Trail | None = field(default=None, compare=False)
    """The parent's. If it has a copy of the environment, only the agent goes through those steps."""

    @property
    def place(self) -> Place:
        return self.step, self.call, self.token

    @property
    def lineage(self) -> list["Fork"]:
        """The forks on the way from the first episode to this one."""
        return [*(self.earlier.lineage if self.earlier else ()), self]


@dataclass(frozen=True, slots=True)
class Attempt:
    """An episode to play."""

    task: Task
    seed: int
    """For the environment's `reset`: the same throughout a group."""
    id: str
    """Seeds the sampling along with `seed`, so it differs within a group."""
    group: str | None = None
    fork: Fork | None = None
    given: Mapping[str, Any] = field(default_factory=dict, hash=False)
    """What the source hands to the agent, such as an instruction or a library of skills."""
    after: str | None = None
    """In a chain, the id of the attempt just before it in the batch, which must end first."""
    measure: bool = False
    """Keep each token's uncertainty in its call's `signals`."""
    trail: Trail | None = field(default=None, compare=False)
    """To fill in, if the environment can `fork()`."""

    @property
    def restored_from(self) -> Trail | None:
        fork = self.fork
        return fork.trail if fork and fork.trail and fork.step in fork.trail.copies else None

    @property
    def steps_restored(self) -> int:
        """How many of its first steps never reach the environment."""
        return self.fork.step if self.fork and self.restored_from else 0

    @property
    def own_seed(self) -> int:
        return derive(self.seed, self.id)

    def call_seeds(self) -> Iterator[int]:
        return (wide(self.own_seed, number) for number in itertools.count())


def branch(task: Task, fork: Fork, name: object) -> Attempt:
    """A continuation of `fork.parent`. Branches with different names have different futures."""
    parent = fork.parent
    assert parent.seed is not None, "only an episode that Saltus played can be replayed"
    assert bool(parent.fork) == bool(fork.earlier), "a branch is replayed through the fork that it came from"
    return Attempt(task, parent.seed, f"{parent.id}/{fork.step}/{name}", parent.group, fork)
