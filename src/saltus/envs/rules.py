"""Instruction following: a reply must satisfy several constraints at once, each of which has an opposite."""

import itertools
from typing import Any

from saltus.envs.answers import mentions
from saltus.envs.contract import Observation, Outcome, Split
from saltus.envs.generated import PEOPLE, THINGS, in_split
from saltus.records import Task

OPTIONS = (("big", "small"), ("new", "old"), ("red", "blue"))


class Rules:
    """The reward is the share of the constraints that are satisfied, and success needs all of them."""

    version = "1"
    instant = True

    def tasks(self, split: Split) -> list[Task]:
        every = itertools.product(PEOPLE, THINGS, *OPTIONS)
        return in_split((Task(" ".join(parts)) for parts in every), split)

    def reset(self, task: Task, seed: int) -> Observation:
        who, thing, *self.wanted = task.id.split()
        text = " ".join([f"Describe the {thing} of {who}.", *map(_rule, self.wanted)])
        return Observation(text, tuple(map(" ".join, itertools.product(*OPTIONS))))

    def details(self) -> dict[str, Any]:
        pairs = (
            options if word == options[0] else options[::-1]
            for word, options in zip(self.wanted, OPTIONS, strict=True)
        )
        return {"constraints": [list(map(_rule, pair)) for pair in pairs]}

    def step(self, action: str) -> Outcome:
        mentioned = {word for pair in OPTIONS for word in pair if mentions(action, word)}
        kept = [
            mentioned.intersection(options) == {word}
            for word, options in zip(self.wanted, OPTIONS, strict=True)
        ]
        signals = {f"kept.{i}": float(is_kept) for i, is_kept in enumerate(kept)}
        return Outcome("Done.", sum(kept) / len(kept), terminated=True, success=all(kept), signals=signals)

    def expert(self) -> str:
        return " ".join(self.wanted)


def _rule(word: str) -> str:
    return f"Call it {word}."
