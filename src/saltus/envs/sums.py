"""Generated word problems, small enough for a small model."""

import random

from saltus.envs.contract import Split, split_of
from saltus.envs.generated import PEOPLE
from saltus.envs.math import Math
from saltus.records import Task

THINGS = ("apples", "books", "coins", "eggs", "pens", "stamps")
GAINS = ("buys {} more", "finds {} more", "is given {} more")
LOSSES = ("loses {}", "sells {}", "gives away {}")


class Sums(Math):
    """Somebody has some things, gains some and loses some. The numbers decide the split."""

    def __init__(self) -> None:
        self.attempts = 1

    def tasks(self, split: Split) -> list[Task]:
        sums = ((a, b, c) for a in range(2, 20) for b in range(2, 10) for c in range(2, 10) if c < a)
        return [_task(*numbers) for numbers in sums if split_of(str(numbers)) == split]


def _task(start: int, gained: int, lost: int) -> Task:
    name = f"{start}+{gained}-{lost}"
    rng = random.Random(name)
    who, things, left = rng.choice(PEOPLE), rng.choice(THINGS), start + gained - lost
    events = rng.sample([rng.choice(GAINS).format(gained), rng.choice(LOSSES).format(lost)], 2)
    question = f"{who} has {start} {things}, {events[0]}, and {events[1]}. How many does {who} have now?"
    return Task(
        name, {"question": question, "answer": str(left), "solution": f"{name} = {left}\n#### {left}"}
    )
