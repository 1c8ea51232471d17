"""The event loop on which agents and environments live.

It has a thread of its own, and the model runs in the caller's. So a long forward pass trips no deadline,
Ctrl-C lands where it should, and a notebook's loop is left alone.
"""

import asyncio
import os
import threading
from collections.abc import Coroutine, Iterable
from contextlib import suppress
from functools import cache
from typing import Any, TypeVar

T = TypeVar("T")


@cache
def event_loop() -> asyncio.AbstractEventLoop:
    """There is one loop for the whole process, so that environments may keep connections between updates."""
    loop = asyncio.new_event_loop()

    def run() -> None:
        while True:
            with suppress(SystemExit, KeyboardInterrupt):  # Raised in any task, these would stop the loop.
                loop.run_forever()

    threading.Thread(target=run, name="saltus-episodes", daemon=True).start()
    return loop


if hasattr(os, "register_at_fork"):  # A child gets the loop, but not its thread.
    os.register_at_fork(after_in_child=event_loop.cache_clear)


def run_sync(work: Coroutine[Any, Any, T]) -> T:
    """Run `work` on that loop and wait for it. If the wait is interrupted, `work` first gets to clean up."""
    started: list[asyncio.Task[Any]] = []

    async def run() -> T:
        started.append(task := asyncio.create_task(work))
        return await task

    async def cancel() -> None:
        for task in started:
            task.cancel()
        await asyncio.gather(*started, return_exceptions=True)

    try:
        return asyncio.run_coroutine_threadsafe(run(), event_loop()).result()
    except KeyboardInterrupt:
        asyncio.run_coroutine_threadsafe(cancel(), event_loop()).result()
        raise


async def gather(work: Iterable[Coroutine[Any, Any, T]]) -> list[T]:
    """Run coroutines concurrently, and return their results in order. The first error cancels the rest."""
    try:
        async with asyncio.TaskGroup() as group:
            tasks = [group.create_task(one) for one in work]
    except ExceptionGroup as errors:
        raise errors.exceptions[0] from None
    return [task.result() for task in tasks]
