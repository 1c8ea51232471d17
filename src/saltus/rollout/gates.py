"""Concurrency limits for the three phases of an episode: setting up, playing and scoring."""

import asyncio
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from typing import Literal

from saltus.rollout.settings import RolloutSettings

Phase = Literal["setting_up", "playing", "scoring"]


class Gates:
    """A semaphore for each phase. A phase with no limit of its own shares that of playing."""

    def __init__(self, settings: RolloutSettings) -> None:
        playing = asyncio.Semaphore(settings.concurrency)
        self._semaphores = {
            "setting_up": asyncio.Semaphore(settings.setting_up) if settings.setting_up else playing,
            "playing": playing,
            "scoring": asyncio.Semaphore(settings.scoring) if settings.scoring else playing,
        }
        self.capacity = settings.concurrency + (settings.setting_up or 0) + (settings.scoring or 0)

    @contextmanager
    def passage(self) -> Iterator[Callable[[Phase], Awaitable[None]]]:
        """Yield a function that enters a phase. An episode keeps its slot until it has the next one."""
        acquired: list[asyncio.Semaphore] = []

        async def enter(phase: Phase) -> None:
            semaphore = self._semaphores[phase]
            if semaphore not in acquired:
                await semaphore.acquire()
                leave()
                acquired.append(semaphore)

        def leave() -> None:
            while acquired:
                acquired.pop().release()

        try:
            yield enter
        finally:
            leave()
