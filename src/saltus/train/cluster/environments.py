"""Environments on Ray's workers. Agents stay in this process, and hold a stand-in."""

import itertools
import secrets
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

from saltus.batches import Line, Lost
from saltus.envs import wire
from saltus.envs.host import WORKER_DIED, EnvironmentFailure, Pooled
from saltus.envs.hosting import Kind
from saltus.train.cluster.pool import Pool


class Placed(Pooled):
    """Stands in for an environment's class."""

    instant = True  # Its stand-ins only wait, so they need no thread.

    def __init__(self, workers: Pool, kind: Kind) -> None:
        self._workers, self._kind, self._turns = workers, kind, itertools.count()

    async def reserve(self) -> Callable[[], "_StandIn"]:
        key = secrets.token_hex(8)
        line, answer = await self._workers.call(next(self._turns), "make", key, self._kind)
        return partial(_StandIn, line, key, *_read(answer))

    async def __call__(self) -> "_StandIn":
        return (await self.reserve())()


class _StandIn:
    def __init__(self, line: Line, key: str, methods: list[str], attributes: dict[str, Any]) -> None:
        self._line, self._key = line, key
        vars(self).update({method: partial(self._call, method) for method in methods} | attributes)

    async def _call(self, method: str, *arguments: Any) -> Any:
        try:
            result, attributes = _read(await self._line.call("call", self._key, method, *arguments))
        except Lost:
            raise EnvironmentFailure("error", f"{WORKER_DIED} in {method}") from None
        vars(self).update(attributes)
        return result

    async def close(self) -> None:
        with suppress(Lost):
            await self._line.call("close", self._key)


def _read(answer: bytes) -> tuple[Any, dict[str, Any]]:
    result, failure, attributes = wire.decode(answer[wire.HEADER :])
    if failure:
        raise EnvironmentFailure(*failure)
    return result, attributes
