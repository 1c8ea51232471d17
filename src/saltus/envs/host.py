"""Runs a user's environment, plain or `async`, so that a hang or an exception ends only its episode."""

import asyncio
import inspect
import logging
import math
import queue
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, Literal, Self

from saltus.envs import alarms
from saltus.errors import blame

log = logging.getLogger("saltus")

CLOSING_TIME = 10.0
WORKER_DIED = "the environment's worker died"
_closing: set[asyncio.Task[None]] = set()  # The event loop keeps only weak references to tasks.
alarms.install()


class EnvironmentFailure(Exception):
    """An environment raised an exception or missed its deadline. `ending` says which."""

    def __init__(self, ending: Literal["timeout", "error"], message: str) -> None:
        super().__init__(message)
        self.ending = ending


class Pooled(ABC):
    """A factory whose instances need a slot, such as a process. The wait counts against no deadline."""

    @abstractmethod
    async def reserve(self) -> Callable[[], Any]:
        """Wait for a slot, and return a function that makes one instance in it."""


def is_our_cancellation(error: BaseException) -> bool:
    """Tell a cancellation of this task from a `CancelledError` that leaks out of the user's own tasks."""
    if not isinstance(error, asyncio.CancelledError):
        return isinstance(error, GeneratorExit)
    task = asyncio.current_task()
    return task is not None and task.cancelling() > 0


class _Raised:
    """An exception held as a result, since a future refuses some exceptions and logs unretrieved ones."""

    def __init__(self, error: BaseException) -> None:
        self.error = error


def _attempt(function: Callable[[], Any]) -> Any:
    try:
        with alarms.scope():
            return function()
    except BaseException as error:  # Even `sys.exit` ends only the episode.
        return _Raised(error)


class _Thread:
    """Runs plain functions in order. It is a daemon thread, so a call that never returns is abandoned."""

    def __init__(self) -> None:
        self._jobs: queue.SimpleQueue[Callable[[], object] | None] = queue.SimpleQueue()
        threading.Thread(target=self._work, name="saltus-environment", daemon=True).start()

    def _work(self) -> None:
        while job := self._jobs.get():
            job()

    def submit(self, function: Callable[[], Any]) -> asyncio.Future[Any]:
        loop = asyncio.get_running_loop()
        future = loop.create_future()
        self._jobs.put(lambda: loop.call_soon_threadsafe(future.set_result, _attempt(function)))
        return future

    def stop(self) -> None:
        self._jobs.put(None)


class _Inline:
    """Runs plain functions on the event loop's thread, for an `instant` environment."""

    def submit(self, function: Callable[[], Any]) -> asyncio.Future[Any]:
        future = asyncio.get_running_loop().create_future()
        future.set_result(_attempt(function))
        return future

    def stop(self) -> None:
        pass


class Host:
    """One instance of an environment, made on entry and closed once on exit.

    Plain methods all run on one thread of the instance's own. Each call has `deadline` seconds.
    """

    def __init__(self, make: Callable[[], Any], deadline: float) -> None:
        self._make, self._deadline = make, deadline
        self.env: Any = None

    async def __aenter__(self) -> Self:
        kind = getattr(self._make, "func", self._make)  # The class, inside a `partial` with its settings.
        make = await kind.reserve() if isinstance(kind, Pooled) else self._make
        self._thread: _Thread | _Inline = _Inline() if getattr(kind, "instant", False) else _Thread()
        self._creation = self._latest = self._thread.submit(make)
        try:
            self.env = await self._finish("creation", self._creation)
        except BaseException as error:
            await self.__aexit__(type(error), error, None)
            raise
        return self

    def has(self, method: str) -> bool:
        return callable(getattr(self.env, method, None))

    async def call(self, method: str, *arguments: Any, patient: bool = False) -> Any:
        self._latest = self._thread.submit(lambda: getattr(self.env, method)(*arguments))
        return await self._finish(method, self._latest, patient)

    async def _finish(self, name: str, future: asyncio.Future[Any], patient: bool = False) -> Any:
        result = future.result() if future.done() else asyncio.shield(future)
        try:
            if inspect.isawaitable(result):
                async with asyncio.timeout(None if patient else self._deadline):
                    while inspect.isawaitable(result):  # First the thread's answer, then an `async` method's.
                        result = await _catching(result)
        except TimeoutError:
            message = f"the environment's {name} took over {self._deadline:g} s (rollout.step_timeout)"
            if name in ("creation", "reset"):
                message += "; if instances wait for a shared pool, lower rollout.concurrency to its size"
            raise EnvironmentFailure("timeout", message) from None
        if isinstance(result, _Raised):
            error = result.error
            if isinstance(error, EnvironmentFailure):
                raise error
            hint = "; set env.process = true" if "only works in main thread" in str(error) else ""
            raise EnvironmentFailure("error", f"the environment's {name} {blame(error)}{hint}") from error
        return result

    async def __aexit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        if self._creation.done() and not self.has("close") and self.env is not None:
            self._thread.stop()
            return
        closing = asyncio.create_task(self._close())
        _closing.add(closing)
        closing.add_done_callback(_closing.discard)
        if isinstance(error, EnvironmentFailure) and not self._creation.done():
            return  # Its creation has had its deadline. Should it ever return, it is closed then.
        try:
            await asyncio.wait([closing], timeout=min(self._deadline, CLOSING_TIME))
        except asyncio.CancelledError:
            await asyncio.wait([closing], timeout=CLOSING_TIME)
            raise

    async def _close(self) -> None:
        try:
            if self.env is None:  # It may yet be made. An `async` factory that was cancelled makes nothing.
                env = await self._creation
                self.env = None if inspect.isawaitable(env) else env
            if not self._latest.done():  # Its thread is stuck, and closing may be what frees it.
                self._thread.stop()
                self._thread = _Thread()
            if self.has("close"):
                await self.call("close")
        except EnvironmentFailure as failure:
            log.warning("%s", failure)
        finally:
            self._thread.stop()


async def hosted(function: Callable[[], Any], deadline: float = math.inf) -> Any:
    """Call a plain or `async` function so that it can block, hang or exit without harm.

    Inside a step it needs no `deadline`, since the step has one.
    """
    async with Host(lambda: function, deadline) as host:
        return await host.call("__call__")


async def _catching(awaitable: Any) -> Any:
    try:
        return await awaitable
    except BaseException as error:
        if is_our_cancellation(error):
            raise
        return _Raised(error)
