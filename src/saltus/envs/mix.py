"""A weighted mixture of environments in one run. A task's id starts with the label of its environment."""

import heapq
import itertools
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import NoReturn

from saltus.envs.contract import Environment
from saltus.errors import SaltusError
from saltus.records import Task


@dataclass(frozen=True)
class Mix:
    members: Mapping[str, Callable[[], Environment]]
    weights: Mapping[str, float]

    def __call__(self) -> NoReturn:
        raise SaltusError("a mix has no instance of its own; name one of its environments")

    def turns(self) -> Iterator[tuple[str, int]]:
        """Yield labels forever, interleaved by weight, each with its number of earlier turns."""

        def schedule(label: str) -> Iterator[tuple[float, str, int]]:
            return (((count + 0.5) / self.weights[label], label, count) for count in itertools.count())

        return ((label, count) for _, label, count in heapq.merge(*map(schedule, self.members)))


def labelled(label: str, task: Task) -> Task:
    return Task(f"{label}/{task.id}", task.data)


def unlabelled(task: Task) -> tuple[str, Task]:
    label, _, task_id = task.id.partition("/")
    return label, Task(task_id, task.data)
