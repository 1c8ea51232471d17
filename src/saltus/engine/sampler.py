"""Continuous batching: replies join and leave the batch at every token."""

import asyncio
import itertools
from collections.abc import Callable, Coroutine, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any, TypeVar

import torch

from saltus.aio import event_loop, run_sync
from saltus.engine.adapters import Switch
from saltus.engine.cache import TreeCache
from saltus.engine.generation import Generation, Request, draw
from saltus.engine.rows import RowCache

T = TypeVar("T")

PATIENCE = 0.003
"""Seconds to wait for one more request. A pass costs nearly as much for one reply as for many."""


@dataclass(eq=False)
class Job:
    """Other work for the model's thread, under the stream and the adapter of `request`."""

    request: Request
    function: Callable[[], Any]
    result: Any = None
    done: bool = False


class Sampler:
    """With `lock_step`, a pass waits for every live episode, so that no batch depends on timing."""

    def __init__(self, states: TreeCache | RowCache, lock_step: bool, switch: Switch | None = None) -> None:
        self.states, self.lock_step = states, lock_step
        self.switch = switch or Switch({}, lambda: None)
        self._numbers = itertools.count(1)
        # These belong to the event loop.
        self._live: set[int] = set()
        self._ended: list[int] = []
        self._asked: dict[Generation | Job, asyncio.Future[None]] = {}
        self._news = asyncio.Event()
        self._task: asyncio.Task[Any] | None = None

    @contextmanager
    def stream(self) -> Iterator[int]:
        self._live.add(number := next(self._numbers))
        try:
            yield number
        finally:
            self._live.remove(number)
            self._ended.append(number)
            self._news.set()

    async def complete(self, generation: Generation | Job) -> None:
        if self._task is None or asyncio.get_running_loop() is not event_loop():
            raise RuntimeError("sampling works only inside Engine.run")
        if generation.done:
            return
        self._asked[generation] = finished = asyncio.get_running_loop().create_future()
        self._news.set()
        try:
            await finished
        finally:
            self._asked.pop(generation, None)

    def run(self, work: Coroutine[Any, Any, T]) -> T:
        """Run `work` on the event loop, and serve its requests from this thread until it ends."""
        finished: list[Generation | Job] = []
        try:
            task = run_sync(self._start(work))
            while not task.done():
                wanted, ended = run_sync(self._exchange(finished, task, bool(self.states.running)))
                finished = [self._do(job) for job in wanted if isinstance(job, Job)]
                replies = [generation for generation in wanted if isinstance(generation, Generation)]
                with torch.no_grad():
                    finished += self._advance_within_memory(replies, ended)
            self._advance([], self._ended)  # Whatever ended along with the work.
            return task.result()
        except BaseException:
            self.states.clear()  # A pass that was cut short leaves nodes half computed.
            raise
        finally:
            self.switch.to(None)
            run_sync(self._stop())

    def _do(self, job: Job) -> Job:
        for generation in list(self.states.running):  # They keep their tokens, and queue again.
            self.states.finish(generation)
        self.switch.to(job.request.adapter)
        job.result = job.function()
        return job

    async def _start(self, work: Coroutine[Any, Any, T]) -> asyncio.Task[T]:
        task = self._task = asyncio.create_task(work)
        task.add_done_callback(lambda _: self._news.set())
        return task

    async def _stop(self) -> None:
        """Wait for cancelled episodes to close their environments."""
        if self._task is not None:
            self._task.cancel()
            await asyncio.gather(self._task, return_exceptions=True)
        self._task, self._ended = None, []

    async def _exchange(
        self, finished: list[Generation | Job], task: asyncio.Task[Any], busy: bool
    ) -> tuple[list[Generation | Job], list[int]]:
        """Hand out finished replies, and collect the requests and ended episodes for the next pass."""
        for generation in finished:
            if (future := self._asked.pop(generation, None)) and not future.done():
                future.set_result(None)
        patient = self.lock_step or finished or not busy
        while patient and not task.done():
            self._news.clear()
            await asyncio.sleep(0)  # Calls that an agent makes side by side arrive together.
            if self._news.is_set():
                continue
            if self._asked and self._live <= {generation.request.stream for generation in self._asked}:
                break
            with suppress(TimeoutError):
                async with asyncio.timeout(PATIENCE if self._asked and not self.lock_step else None):
                    await self._news.wait()
                continue
            break
        ended, self._ended = self._ended, []
        return sorted(self._asked, key=lambda generation: generation.request.stream), ended

    def _advance_within_memory(self, wanted: list[Generation], ended: list[int]) -> list[Generation]:
        """Out of memory, drop the cache and lower the budgets. Replies keep their tokens, and queue again."""
        with suppress(torch.OutOfMemoryError):
            return self._advance(wanted, ended)
        self.states.budgets.lower(max(generation.limit for generation in wanted))
        self.states.clear()
        return [generation for generation in wanted if generation.done]

    def _advance(self, wanted: list[Generation], ended: list[int]) -> list[Generation]:
        """Add a token to every reply that there is room for, and return those that are complete."""
        states = self.states
        for abandoned in states.running.keys() - set(wanted):
            states.finish(abandoned)
        for stream in ended:
            states.release(stream)
        if wanted:
            wanted = self._under_one_adapter(wanted)
        for generation in wanted:  # Oldest episode first, and no younger one jumps the queue.
            if generation not in states.running and not states.admit(generation):
                break
        if running := list(states.running):
            draw(running, states.read(running), states.network.head)
        finished = [generation for generation in running if generation.done]
        for generation in finished:
            states.finish(generation)
        return finished

    def _under_one_adapter(self, wanted: list[Generation]) -> list[Generation]:
        """Adapters take turns. Once the oldest request wants another, no more join the present one."""
        running = [generation for generation in wanted if generation in self.states.running]
        self.switch.to(adapter := (running or wanted)[0].request.adapter)
        if wanted[0].request.adapter is not adapter:
            return running
        return [generation for generation in wanted if generation.request.adapter is adapter]
