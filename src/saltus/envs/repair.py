"""Repair of a few lines of code from the feedback of tests. Lines are looked up in a table, and never run."""

import itertools
import random
import re
from collections.abc import Callable
from functools import cache
from typing import Annotated

from pydantic import Field

from saltus.envs.contract import Observation, Outcome, Split
from saltus.envs.generated import drawn_tasks, in_split
from saltus.records import Task

XS = (4, 1, 9, 2, 7)  # Each expression gives another value on it.
EXPRESSIONS: dict[str, Callable[[tuple[int, ...]], int]] = {
    "sum(xs)": sum,
    "len(xs)": len,
    "min(xs)": min,
    "max(xs)": max,
    "xs[0]": lambda xs: xs[0],
    "xs[-1]": lambda xs: xs[-1],
}
INTENDED = dict(zip(("total", "count", "lowest", "highest", "first", "last"), EXPRESSIONS, strict=True))
TASKS_DRAWN = 3000

Program = dict[str, str]
"""A program maps each variable to its expression."""


class Repair:
    """Rewrite a program until each variable holds what its name says. That earns a reward of 1.

    Each step reports the share of tests that pass as the signal `score`, and earns `progress_reward` times
    its change.
    """

    version = "1"
    instant = True
    instructions = "Fix the code. Reply with the new lines."

    def __init__(
        self,
        lines: Annotated[int, Field(ge=2, le=3)] = 2,
        max_steps: Annotated[int, Field(ge=1)] = 3,
        progress_reward: Annotated[float, Field(ge=0)] = 0.0,
    ) -> None:
        self.lines, self.max_steps, self.progress_reward = lines, max_steps, progress_reward

    def tasks(self, split: Split) -> list[Task]:
        return in_split(drawn_tasks(TASKS_DRAWN, _task, self.lines), split)

    def reset(self, task: Task, seed: int) -> Observation:
        self.program: Program = dict(zip(task.data["names"], task.data["expressions"], strict=True))
        self.steps = 0
        return self._look()

    def step(self, action: str) -> Outcome:
        self.steps += 1
        before, edit = self._score(), self._parse(action)
        self.program |= edit
        score = self._score()
        return Outcome(
            self._look("" if edit else "Cannot read that.\n"),
            (score == 1) + self.progress_reward * (score - before),
            terminated=score == 1,
            truncated=score < 1 and self.steps >= self.max_steps,
            success=score == 1,
            valid=bool(edit),
            signals={"score": score},
        )

    def expert(self) -> str:
        return _written({name: INTENDED[name] for name in self.program})

    def _parse(self, action: str) -> Program:
        """Return the lines to replace, or none if any is not an assignment that this program could have."""
        lines = [re.sub(r"\s", "", line) for line in action.splitlines() if not line.startswith("```")]
        edit = {name: expression for name, _, expression in (line.partition("=") for line in lines if line)}
        return edit if edit.keys() <= self.program.keys() and set(edit.values()) <= EXPRESSIONS.keys() else {}

    def _failing(self) -> list[str]:
        return [name for name, text in self.program.items() if _value(text) != _value(INTENDED[name])]

    def _score(self) -> float:
        return 1 - len(self._failing()) / len(self.program)

    def _look(self, remark: str = "") -> Observation:
        code = _written(self.program)
        report = [
            f"{name} is {_value(self.program[name])}, not {_value(INTENDED[name])}."
            for name in self._failing()
        ]
        text = f"{remark}{code}\n" + (" ".join(report) or "All tests pass.")
        return Observation(text, _rewrites(tuple(self.program)), state=code)


def _value(expression: str) -> int:
    return EXPRESSIONS[expression](XS)


def _written(program: Program) -> str:
    return "\n".join(f"{name} = {expression}" for name, expression in program.items())


@cache
def _rewrites(names: tuple[str, ...]) -> tuple[str, ...]:
    programs = itertools.product(EXPRESSIONS, repeat=len(names))
    return tuple(_written(dict(zip(names, expressions, strict=True))) for expressions in programs)


def _task(rng: random.Random, lines: int) -> Task | None:
    names, expressions = rng.sample(list(INTENDED), lines), rng.choices(list(EXPRESSIONS), k=lines)
    if expressions == [INTENDED[name] for name in names]:
        return None
    name = ",".join(map("=".join, zip(names, expressions, strict=True)))
    return Task(name, {"names": names, "expressions": expressions})
