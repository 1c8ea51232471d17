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


class Wish(IntEnum):
    """The highest wins the vote."""

    NOTHING = 0
    TRAIN = 1
    READ = 2
    COMMAND = 3


class Ranks:
    """The process group must be up. `fill` makes an empty pass."""

    def __init__(self, fill: Callable[[Wish], None]) -> None:
        self.rank, self.count, self._fill = distributed.get_rank(), distributed.get_world_size(), fill
        # Followers wait here while episodes are played, however long that takes.
        self.group: Any = distributed.new_group(backend="gloo", timeout=timedelta(days=30))
        self.commands: dict[str, Callable[..., Any]] = {}
        self.together = False
        """Whether all ranks are running the same command."""
        self._fault: str | None = None

    def call(self, name: str, *arguments: Any) -> Any:
        """Run a command on every rank, and give this one's result."""
        if self.together:
            return self.commands[name](*arguments)
        with self.guarded():
            self._vote(Wish.COMMAND)
            distributed.broadcast_object_list([(name, arguments)], 0, self.group)
            return self._run(name, arguments)

    def follow(self) -> None:
        """Until the leader dismisses them."""
        while wish := self._vote(Wish.NOTHING):
            if wish is Wish.COMMAND:
                message: list[Any] = [None]
                distributed.broadcast_object_list(message, 0, self.group)
                self._run(*message[0])
            else:
                self._fill(wish)

    def dismiss(self) -> None:
        if not self._fault:
            with self.guarded():
                self._vote(Wish.NOTHING)

    def wait_for(self, wish: Wish) -> None:
        """Return when it is time for this kind of pass; for `NOTHING`, when no rank has any left."""
        while (agreed := self._vote(wish)) is not wish:
            self._fill(agreed)

    def gather(self, value: T) -> list[T]:
        values: list[Any] = [None] * self.count
        distributed.all_gather_object(values, value, self.group)
        return values

    @contextmanager
    def guarded(self) -> Iterator[None]:
        """After a failure part way through, no rank knows where the others are."""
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

    def _vote(self, wish: Wish) -> Wish:
        distributed.all_reduce(votes := torch.tensor([int(wish)]), distributed.ReduceOp.MAX, self.group)
        return Wish(int(votes))
