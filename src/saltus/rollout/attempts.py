"""Requests for episodes: a task and its seeds, and for a branch, where it forks from its parent."""

import itertools
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from saltus.records import Episode, Place, Task
from saltus.rollout.snapshots import Snapshots
from saltus.seeds import derive, wide


@dataclass(frozen=True, slots=True)
class Fork:
    """Where a branch leaves its parent. The agent and the environment replay the steps before that."""

    parent: Episode
    step: int
    """The first step whose outcome is resampled."""
    same_action: bool = False
    """Whether that step repeats the parent's action, so that only the environment's response is resampled."""
    turns: int | None = None
    """The branch stops after this many steps from the fork."""
    call: int = 0
    token: int = 0
    """With `call`, the first token of that step that is resampled."""
    earlier: "Fork | None" = None
    """If the parent is itself a branch, the fork that it came from, which is at this step or before."""
    snapshots: Snapshots | None = field(default=None, compare=False)
    """The parent's snapshots. If one is of this step, only the agent replays the earlier steps."""

    @property
    def place(self) -> Place:
        return self.step, self.call, self.token

    @property
    def lineage(self) -> list["Fork"]:
        """The forks on the path from the root episode to this branch."""
        return [*(self.earlier.lineage if self.earlier else ()), self]


@dataclass(frozen=True, slots=True)
class Attempt:
    """A request for one rollout."""

    task: Task
    seed: int
    """The seed of the environment's `reset`, which is the same throughout a group."""
    id: str
    """The id seeds the sampling along with `seed`, so it must differ within a group."""
    group: str | None = None
    fork: Fork | None = None
    given: Mapping[str, Any] = field(default_factory=dict, hash=False)
    """What the source passes to the agent. `saltus.rollout.prompting` has the keys that any agent obeys."""
    after: str | None = None
    """The id of the attempt just before it in the batch, if that must end before this one starts."""
    measure: bool = False
    """Whether to keep each token's entropy and confidence in its call's `signals`."""
    snapshots: Snapshots | None = field(default=None, compare=False)
    """Where to save snapshots for later branches, if the environment can `fork()`."""

    @property
    def restored_from(self) -> Snapshots | None:
        """The parent's snapshots, if this branch can start from one."""
        fork = self.fork
        return fork.snapshots if fork and fork.snapshots and fork.step in fork.snapshots.copies else None

    @property
    def steps_restored(self) -> int:
        """How many of the first steps come from snapshots, and never reach the environment."""
        return self.fork.step if self.fork and self.restored_from else 0

    @property
    def sampling_seed(self) -> int:
        """The seed of this episode's sampling, which no other member of the group has."""
        return derive(self.seed, self.id)

    def call_seeds(self) -> Iterator[int]:
        return (wide(self.sampling_seed, number) for number in itertools.count())


def branch(task: Task, fork: Fork, name: object) -> Attempt:
    """Return the attempt that continues `fork.parent`. Branches with different names get different seeds."""
    parent = fork.parent
    assert parent.seed is not None, "only an episode that Saltus played can be replayed"
    assert bool(parent.fork) == bool(fork.earlier), "a branch is replayed through the fork that it came from"
    return Attempt(task, parent.seed, f"{parent.id}/{fork.step}/{name}", parent.group, fork)
