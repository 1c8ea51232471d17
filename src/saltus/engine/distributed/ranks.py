"""Keeping the ranks of a sharded model in step.

Each pass gathers weights from every rank, yet ranks have different numbers of passes to make. So before
each, they vote on its kind, and a rank with nothing of that kind to do runs one token through the model.
The first rank leads: it alone runs the loop, and tells the others what to join in.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from enum import IntEnum
from typing import Any, TypeVar

import torch
from torch import distributed

from saltus.errors import SaltusError, describe

T = TypeVar("T")


class Phase(IntEnum):
    """What a rank wants to do next. The highest wins the vote."""

    NOTHING = 0
    TRAIN = 1
    INFERENCE = 2
    COMMAND = 3


class Ranks:
    """Coordinates the ranks of a running process group. `dummy_pass` runs one token, to keep in step."""

    def __init__(self, dummy_pass: Callable[[Phase], None]) -> None:
        self.rank, self.count, self._dummy_pass = (
            distributed.get_rank(),
            distributed.get_world_size(),
            dummy_pass,
        )
        # Followers wait here while episodes are played, however long that takes.
        self.group: Any = distributed.new_group(backend="gloo", timeout=timedelta(days=30))
        self.commands: dict[str, Callable[..., Any]] = {}
        self.together = False
        """Whether all ranks are running the same command."""
        self._fault: str | None = None

    def call(self, name: str, *arguments: Any) -> Any:
        """Run a command on every rank, and return this rank's result."""
        if self.together:
            return self.commands[name](*arguments)
        with self.guarded():
            self._vote(Phase.COMMAND)
            distributed.broadcast_object_list([(name, arguments)], 0, self.group)
            return self._run(name, arguments)

    def follow(self) -> None:
        """Take part in rank 0's commands and passes, until it dismisses the others."""
        while phase := self._vote(Phase.NOTHING):
            if phase is Phase.COMMAND:
                message: list[Any] = [None]
                distributed.broadcast_object_list(message, 0, self.group)
                self._run(*message[0])
            else:
                self._dummy_pass(phase)

    def dismiss(self) -> None:
        if not self._fault:
            with self.guarded():
                self._vote(Phase.NOTHING)

    def wait_for(self, phase: Phase) -> None:
        """Return when it is time for this kind of pass; for `NOTHING`, when no rank has any left."""
        while (agreed := self._vote(phase)) is not phase:
            self._dummy_pass(agreed)

    def gather(self, value: T) -> list[T]:
        values: list[Any] = [None] * self.count
        distributed.all_gather_object(values, value, self.group)
        return values

    @contextmanager
    def guarded(self) -> Iterator[None]:
        """Refuse all further work after a failure inside, since the ranks may then be out of step."""
        if self._fault:
            raise SaltusError(self._fault)
        try:
            yield
        except BaseException as error:
            self._fault = (
                f"the trainers stopped ({describe(error):.200}); --resume goes on from the last checkpoint"
            )
            if isinstance(error, RuntimeError):
                raise SaltusError(self._fault) from error
            raise

    def _run(self, name: str, arguments: tuple[Any, ...]) -> Any:
        self.together = True
        try:
            return self.commands[name](*arguments)
        finally:
            self.together = False

    def _vote(self, phase: Phase) -> Phase:
        votes = torch.tensor([int(phase)])
        distributed.all_reduce(votes, distributed.ReduceOp.MAX, self.group)
        return Phase(int(votes))
