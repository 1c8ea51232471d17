"""DAPO's dynamic sampling."""

from dataclasses import replace

from pydantic import PositiveInt

from saltus.records import Episode
from saltus.selection.filters import mixed_groups
from saltus.train.sources.rollouts import Memory, Source, Supplies


class Refill(Source):
    """Plays on, for up to `rounds` batches, until `rollout.tasks` groups have both a success and a failure.

    It gives all that it played, so that the metrics are true. The selection `mixed` then keeps those groups.
    """

    def __init__(self, supplies: Supplies, rounds: PositiveInt = 10) -> None:
        super().__init__(supplies)
        self.rounds = rounds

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
