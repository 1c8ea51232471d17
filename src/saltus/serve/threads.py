"""Running a function, plain or `async`, off the event loop that answers requests."""

import asyncio
import inspect
import threading
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from functools import cache
from typing import Any, TypeVar

from saltus.aio import event_loop

T = TypeVar("T")

# All user functions share one loop, since libraries keep connections between calls, and those belong to it.
_user_loop = cache(event_loop.__wrapped__)


class BackgroundCall:
    """Starts a function on a thread. `on_done` is called on the caller's loop, with its result or error."""

    def __init__(self, function: Callable[[], Any], on_done: Callable[[Any], None]) -> None:
        self._coroutine: Future[Any] | None = None
        caller_loop, user_loop = asyncio.get_running_loop(), _user_loop()

        def run() -> None:
            try:
                result = function()
                if inspect.iscoroutine(result):
                    self._coroutine = asyncio.run_coroutine_threadsafe(result, user_loop)
                    result = self._coroutine.result()
            except BaseException as error:
                result = error
            caller_loop.call_soon_threadsafe(on_done, result)

        threading.Thread(target=run, name="saltus-function", daemon=True).start()

    def cancel(self) -> None:
        """Cancel an `async` function. A plain one cannot be stopped, and its thread is left to run."""
        if self._coroutine:
            self._coroutine.cancel()


async def on_thread(function: Callable[[], T]) -> T:
    """Call a function on a new thread. In a shared pool, a few slow calls would keep quick ones waiting."""
    pool = ThreadPoolExecutor(1, "saltus-request")
    try:
        return await asyncio.get_running_loop().run_in_executor(pool, function)
    finally:
        pool.shutdown(wait=False)
