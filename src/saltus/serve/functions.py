"""Running a function, plain or `async`, away from the loop that answers requests."""

import asyncio
import inspect
import threading
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from functools import cache
from typing import Any, TypeVar

from saltus.aio import event_loop

T = TypeVar("T")

# All share one, since libraries keep connections from call to call, and those belong to a loop.
_their_loop = cache(event_loop.__wrapped__)


class Running:
    """`finished` is called on the present loop, with what the function returned or raised."""

    def __init__(self, function: Callable[[], Any], finished: Callable[[Any], None]) -> None:
        self._coroutine: Future[Any] | None = None
        ours, theirs = asyncio.get_running_loop(), _their_loop()

        def run() -> None:
            try:
                if inspect.iscoroutine(result := function()):
                    self._coroutine = asyncio.run_coroutine_threadsafe(result, theirs)
                    result = self._coroutine.result()
            except BaseException as error:
                result = error
            ours.call_soon_threadsafe(finished, result)

        threading.Thread(target=run, name="saltus-function", daemon=True).start()

    def cancel(self) -> None:
        """A plain function cannot be stopped. If it never returns, its thread is left behind."""
        if self._coroutine:
            self._coroutine.cancel()


async def on_thread(function: Callable[[], T]) -> T:
    """On a thread of its own, since a few slow calls would fill a pool, and keep quick ones waiting."""
    pool = ThreadPoolExecutor(1, "saltus-request")
    try:
        return await asyncio.get_running_loop().run_in_executor(pool, function)
    finally:
        pool.shutdown(wait=False)
