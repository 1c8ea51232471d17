"""An episode is set up, played and scored, and each of the three has a bound of its own."""

import asyncio
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from typing import Literal

from saltus.rollout.settings import RolloutSettings

Phase = Literal["setting_up", "playing", "scoring"]


class Gates:
    """A phase with no bound of its own counts as playing."""

    def __init__(self, settings: RolloutSettings) -> None:
        playing = asyncio.Semaphore(settings.concurrency)
        self._places = {
            "setting_up": asyncio.Semaphore(settings.setting_up) if settings.setting_up else playing,
            "playing": playing,
            "scoring": asyncio.Semaphore(settings.scoring) if settings.scoring else playing,
        }
        self.capacity = settings.concurrency + (settings.setting_up or 0) + (settings.scoring or 0)

    @contextmanager
    def passage(self) -> Iterator[Callable[[Phase], Awaitable[None]]]:
        """Gives a way to enter a phase. An episode keeps its place until it has the next, so none pile up."""
        held: list[asyncio.Semaphore] = []

        async def enter(phase: Phase) -> None:
            if (place := self._places[phase]) not in held:
                await place.acquire()
                leave()
                held.append(place)

        def leave() -> None:
            while held:
                held.pop().release()

        try:
            yield enter
        finally:
            leave()
