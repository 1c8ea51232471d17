"""Many small calls to another process as a few large ones, since each costs Ray about a millisecond.

A batch's answers come back as they are ready, so a slow call holds up no other.
"""

import asyncio
import secrets
from collections.abc import Awaitable, Callable
from typing import Any

LINGER = 0.01
"""Seconds for which a finished answer waits for the others of its batch."""
Asked = tuple[str, tuple[Any, ...]]
Answers = dict[int, tuple[BaseException | None, Any]]


class Lost(Exception):
    """The process died, or was started again, before it answered."""


class RpcServer:
    """A subclass's `async` methods can be called through an `RpcClient`."""

    def __init__(self) -> None:
        self._batches: dict[str, dict[int, asyncio.Task[Any]]] = {}

    async def exchange(self, key: str, asked: list[Asked]) -> Answers | None:
        """Begin what is `asked`, and give that batch's next answers; `None` if it is not known here."""
        if asked:
            work = (getattr(self, method)(*arguments) for method, arguments in asked)
            self._batches[key] = dict(enumerate(map(asyncio.create_task, work)))
        if not (tasks := self._batches.pop(key, None)):
            return None
        await asyncio.wait(tasks.values(), return_when=asyncio.FIRST_COMPLETED)
        await asyncio.wait(tasks.values(), timeout=LINGER)
        if waiting := {i: task for i, task in tasks.items() if not task.done()}:
            self._batches[key] = waiting
        done = ((i, task, task.exception()) for i, task in tasks.items() if task.done())
        return {i: (error, None if error else task.result()) for i, task, error in done}


class RpcClient:
    """Batches calls to an `RpcServer`. `exchange` reaches that server, and raises `failure` if it cannot."""

    def __init__(self, exchange: Callable[..., Awaitable[Answers | None]], failure: type[Exception]) -> None:
        self._exchange, self._failure = exchange, failure
        self._next: list[tuple[Asked, asyncio.Future[Any]]] = []
        self._sending: set[asyncio.Task[None]] = set()

    async def call(self, method: str, *arguments: Any) -> Any:
        if not self._next:
            self._sending.add(task := asyncio.create_task(self._send()))
            task.add_done_callback(self._sending.discard)
        self._next.append(((method, arguments), answer := asyncio.get_running_loop().create_future()))
        error, result = await answer
        if error:
            raise error
        return result

    async def _send(self) -> None:
        await asyncio.sleep(0.002)  # Episodes that were answered together ask again together.
        batch, self._next, key = self._next, [], secrets.token_hex(8)
        asked, waiting = [request for request, _ in batch], dict(enumerate(answer for _, answer in batch))
        while waiting:
            try:
                answers, asked = await self._exchange(key, asked) or _all_fail(waiting, Lost()), []
            except Exception as error:
                answers = _all_fail(waiting, Lost() if isinstance(error, self._failure) else error)
            for i, result in answers.items():
                if not (answer := waiting.pop(i)).done():
                    answer.set_result(result)


def _all_fail(waiting: dict[int, Any], error: Exception) -> Answers:
    return dict.fromkeys(waiting, (error, None))
