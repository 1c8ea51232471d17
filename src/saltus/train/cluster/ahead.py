"""Sampling that goes on during the update.

Batches are trained in the order that they were begun, each one whole. So a long episode is waited for, and
never loses its place to a short one, and the tasks of an update are those of a synchronous run.
"""

import asyncio
import copy
from collections import deque
from collections.abc import Mapping
from dataclasses import replace

from saltus.aio import run_sync
from saltus.credit import Assignment
from saltus.errors import SaltusError
from saltus.recipe.schema import Recipe
from saltus.records import Episode
from saltus.rollout.gates import Gates
from saltus.train.sources.base import Memory, Source


def check_can_sample_ahead(recipe: Recipe) -> None:
    """Only a source that does no more than plan its `attempts` can run ahead of the updates."""
    for stage in recipe.staged().values() if recipe.cluster.staleness else ():
        for method in ("next_batch", "observe"):
            if getattr(stage.source.part, method, None) is not getattr(Source, method):
                raise SaltusError(f"{stage.source} waits for each result, so it needs cluster.staleness = 0")


class Ahead(Source):
    """The batch of update u begins `staleness` updates early. None begins for an update past `last`."""

    def __init__(self, source: Source, staleness: int, last: int) -> None:
        super().__init__(source.supplies)
        arena = source.supplies.arena
        self._source, self._staleness, self._last = source, staleness, last
        self._arena = replace(arena, gates=Gates(arena.settings), on_progress=lambda done, total: None)
        self._playing: deque[asyncio.Task[list[Episode]]] = deque()
        self._foreseen: Memory = {}
        vars(self).update(held_out=source.held_out, export=source.export, warms_up=source.warms_up)

    def next_batch(self, update: int, memory: Memory) -> list[Episode]:
        if not self._playing:
            self._foreseen = copy.deepcopy(memory)
        # `memory` counts only what has been trained on, so a resumed run begins the rest again.
        self._source.attempts(update, memory)
        later = range(update + len(self._playing), min(update + self._staleness, self._last) + 1)
        batches = [self._source.attempts(number, self._foreseen) for number in later]

        async def oldest() -> list[Episode]:
            self._playing += (asyncio.create_task(self._arena.playing(attempts)) for attempts in batches)
            return await self._playing.popleft()

        return self._arena.engine.run(oldest())

    def observe(
        self, update: int, episodes: list[Episode], credit: Assignment, memory: Memory
    ) -> Mapping[str, float]:
        calls = (call for episode in episodes for step in episode.steps for call in step.calls)
        versions = [call.version for call in calls if call.logprobs]  # A demonstration has no version.
        return {"policy_lag": self._arena.engine.version - min(versions)} if versions else {}

    def close(self) -> None:
        async def cancel() -> None:
            for task in self._playing:
                task.cancel()
            await asyncio.gather(*self._playing, return_exceptions=True)

        run_sync(cancel())
