"""Vocabulary and helpers that the procedurally generated environments share."""

import random
from collections.abc import Callable, Hashable, Iterable
from functools import cache

from saltus.envs.contract import Split, split_of
from saltus.records import Task

PEOPLE = ("Ann", "Bob", "Dan", "Eve", "Joe", "Kim", "Max", "Sam")
THINGS = ("bag", "book", "coat", "cup", "hat", "key", "pen", "ring")
MOVES = {"left": (0, -1), "down": (1, 0), "right": (0, 1), "up": (-1, 0)}
"""Each move's change of row and column, in the order of Gymnasium's action numbers."""


@cache
def drawn_tasks(count: int, sample: Callable[..., Task | None], *shape: Hashable) -> list[Task]:
    """Return the distinct tasks that `count` calls of `sample(rng, *shape)` give, in the order sampled."""
    rng = random.Random(0)
    return list({task.id: task for _ in range(count) if (task := sample(rng, *shape))}.values())


def in_split(tasks: Iterable[Task], split: Split) -> list[Task]:
    """Keep the tasks of one split. Their ids must hold all their content, since those are hashed."""
    return [task for task in tasks if split_of(task.id) == split]


def bare(action: str) -> str:
    """Normalise an action to lower case, without a full stop."""
    return action.strip().rstrip(".").lower()
