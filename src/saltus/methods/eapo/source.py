"""EAPO's schedule, on which the expert answers less and less often."""

from dataclasses import dataclass, replace

from pydantic import PositiveFloat

from saltus.declarations import declare
from saltus.errors import SaltusError
from saltus.methods.eapo.agent import CHANCE
from saltus.recipe.schema import Recipe
from saltus.rollout import Attempt
from saltus.train.sources.base import NO_REPLAY, Memory, Source, count_update


def _check(recipe: Recipe) -> None:
    name = recipe.agent.name
    if ":" not in name and name != "consulting":
        raise SaltusError(f'the agent {name} never asks an expert; set agent.name = "consulting"')


@declare(prevents=NO_REPLAY, check=_check)
@dataclass
class FadingExpert(Source):
    """In the stage's n-th update, the expert answers with the probability min(1, `patience` / n)."""

    warms_up = True

    patience: PositiveFloat = 5.0

    def attempts(self, update: int, memory: Memory) -> list[Attempt]:
        chance = min(1.0, self.patience / count_update(memory))
        attempts = super().attempts(update, memory)
        return [replace(attempt, given={**attempt.given, CHANCE: chance}) for attempt in attempts]
