"""What the generated games share."""

import random
from collections.abc import Callable, Hashable, Iterable
from functools import cache

from saltus.envs.contract import Split, split_of
from saltus.records import Task

PEOPLE = ("Ann", "Bob", "Dan", "Eve", "Joe", "Kim", "Max", "Sam")
THINGS = ("bag", "book", "coat", "cup", "hat", "key", "pen", "ring")
MOVES = {"left": (0, -1), "down": (1, 0), "right": (0, 1), "up": (-1, 0)}
"""In the order of Gymnasium's action numbers, each with its change of row and column."""


@cache
def drawn_tasks(count: int, draw_one: Callable[..., Task | None], *shape: Hashable) -> list[Task]:
    """The distinct tasks that `count` calls of `draw_one(draw, *shape)` give, in the order drawn."""
    draw = random.Random(0)
    return list({task.id: task for _ in range(count) if (task := draw_one(draw, *shape))}.values())


def in_split(tasks: Iterable[Task], split: Split) -> list[Task]:
    """For tasks whose ids hold all their content."""
    return [task for task in tasks if split_of(task.id) == split]


def bare(action: str) -> str:
    """Without capitals or a full stop."""
    return action.strip().rstrip(".").lower()
