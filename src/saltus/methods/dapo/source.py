"""The episode source of the method `dapo`."""

from dataclasses import dataclass, replace

from pydantic import PositiveInt

from saltus.credit.steps import succeeded
from saltus.declarations import declare
from saltus.errors import SaltusError
from saltus.recipe.schema import Recipe
from saltus.records import Episode
from saltus.rollout.played import in_groups
from saltus.train.sources.base import Memory, Source


def mixed_groups(episodes: list[Episode]) -> list[list[Episode]]:
    return [
        group
        for group in in_groups(episodes)
        if {succeeded(own) for own in group if not own.broken} >= {True, False}
    ]


def _check(recipe: Recipe) -> None:
    if recipe.select.name != "mixed":
        raise SaltusError('the source refill goes with select.name = "mixed", which drops the tied groups')


@declare(check=_check)
@dataclass
class Refill(Source):
    """DAPO: plays on, for up to `rounds` batches, until `rollout.tasks` groups have a success and a failure.

    It gives all that it played, so that the metrics are true. The selection `mixed` then keeps those groups.
    """

    rounds: PositiveInt = 10

    def next_batch(self, update: int, memory: Memory) -> list[Episode]:
        arena, played = self.supplies.arena, list[Episode]()
        for number in range(self.rounds):
            attempts = self.attempts(update, memory)
            played += arena.play(
                [replace(a, id=f"{a.id}/{number}", group=f"{a.group}/{number}") for a in attempts]
            )
            if len(mixed_groups(played)) >= arena.settings.tasks:
                break
        return played
