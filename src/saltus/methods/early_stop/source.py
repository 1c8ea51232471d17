"""The episode source of the method `early_stop`."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from statistics import fmean
from typing import Annotated

from pydantic import Field

from saltus.aio import run_sync
from saltus.credit import Assignment
from saltus.credit.steps import succeeded
from saltus.declarations import declare
from saltus.envs.mix import Mix
from saltus.errors import SaltusError
from saltus.records import Episode
from saltus.rollout import Attempt, Game, Reply
from saltus.rollout.arena import play_as
from saltus.rollout.episodes import AllBroken
from saltus.rollout.hooks import STOPPED, Hook, Turn
from saltus.rollout.prompting import HOOK
from saltus.rollout.teachers import expert_play
from saltus.train.sources.base import NO_REPLAY, Memory, Metrics, Source


@declare(prevents=NO_REPLAY)
@dataclass
class EarlyStop(Source):
    """ActiveVLN: a hook stops an episode that has taken `factor` times the moves of the expert."""

    factor: Annotated[float, Field(ge=1)] = 2.0

    def __post_init__(self) -> None:
        self._metrics: Metrics = {}
        if self.supplies.scratch and not self.supplies.tasks.has_expert:
            raise SaltusError(
                'early_stop needs an environment with an expert() method; try source.name = "horizons"'
            )

    def next_batch(self, update: int, memory: Memory) -> list[Episode]:
        arena, attempts = self.supplies.arena, self.attempts(update, memory)
        lengths = self._expert_lengths(attempts)
        most = arena.settings.max_turns
        budgets = {
            group: min(math.floor(self.factor * moves + 1e-9), most) if moves else most
            for group, moves in lengths.items()
        }
        played = arena.play([replace(own, given={HOOK: _stop_after(budgets[own.group])}) for own in attempts])
        self._metrics = {
            "budget": fmean(budgets.values()),
            "stopped": fmean(STOPPED in episode.metadata for episode in played),
            "expert_failures": list(lengths.values()).count(None),
        }
        return played

    def _expert_lengths(self, attempts: Sequence[Attempt]) -> dict[str | None, int | None]:
        """For each group, from one game that costs no tokens; `None` if the expert does not win it."""
        arena = self.supplies.arena

        async def follow(game: Game) -> None:
            while not game.done:
                await game.step(await expert_play(game, 0))

        games = {own.group: replace(own, id=f"{own.group}.expert") for own in attempts}
        try:
            played = run_sync(play_as(follow, list(games.values()), arena))
        except AllBroken as failure:
            if not isinstance(arena.make_env, Mix):  # In a mix, a batch may have only members with no expert.
                raise
            played = failure.episodes
        return {own.group: len(own.steps) if succeeded(own) and not own.broken else None for own in played}

    def observe(self, update: int, episodes: list[Episode], credit: Assignment, memory: Memory) -> Metrics:
        return self._metrics


def _stop_after(moves: int) -> Hook:
    async def hook(turn: Turn) -> Reply:
        if len(turn.env.steps) >= moves:
            turn.stop()
        return await turn.ask()

    return hook
