"""ScalingInter-RL's curriculum: a turn limit that rises in steps."""

from dataclasses import dataclass
from typing import Annotated

from pydantic import Field, PositiveInt

from saltus.credit import Assignment
from saltus.declarations import declare
from saltus.errors import SaltusError
from saltus.recipe.schema import Recipe
from saltus.records import Episode
from saltus.rollout.arena import with_settings
from saltus.train.sources.base import NO_REPLAY, Memory, Metrics, Source, count_update


def _check(recipe: Recipe) -> None:
    longest = max(recipe.source.settings["turns"])
    if longest > recipe.rollout.max_turns:
        raise SaltusError(f"source.turns goes up to {longest}; raise rollout.max_turns to that")


@declare(prevents=NO_REPLAY, check=_check)
@dataclass
class Horizons(Source):
    """ScalingInter-RL: the turn limit moves on to the next of `turns` every `every` updates."""

    turns: Annotated[tuple[PositiveInt, ...], Field(min_length=1)] = (10, 20, 30)
    every: PositiveInt = 100

    def _limit(self, memory: Memory) -> int:
        return self.turns[min((memory["updates"] - 1) // self.every, len(self.turns) - 1)]

    def next_batch(self, update: int, memory: Memory) -> list[Episode]:
        count_update(memory)
        arena = with_settings(self.supplies.arena, max_turns=self._limit(memory))
        return arena.play(self.attempts(update, memory))

    def observe(self, update: int, episodes: list[Episode], credit: Assignment, memory: Memory) -> Metrics:
        return {"horizon": self._limit(memory)}
