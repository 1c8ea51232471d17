"""Environments on Ray's workers. Agents stay in this process, and hold a stand-in."""

import itertools
import secrets
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

from saltus.envs import wire
from saltus.envs.host import WORKER_DIED, EnvironmentFailure, Pooled
from saltus.envs.processes import Answer, StandIn, read_answer
from saltus.envs.rpc_server import Kind
from saltus.rpc import Lost, RpcClient
from saltus.train.cluster.pool import Pool


class Placed(Pooled):
    """Stands in for an environment's class."""

    instant = True  # Its stand-ins only wait, so they need no thread.

    def __init__(self, workers: Pool, kind: Kind) -> None:
        self._workers, self._kind, self._turns = workers, kind, itertools.count()

    async def reserve(self) -> Callable[[], StandIn]:
        key = secrets.token_hex(8)
        client, answer = await self._workers.call(next(self._turns), "make", key, self._kind)
        made = read_answer(answer[wire.HEADER :])
        return partial(StandIn, made, partial(_call, client, key), partial(_close, client, key))

    async def __call__(self) -> StandIn:
        return (await self.reserve())()


async def _call(client: RpcClient, key: str, method: str, *arguments: Any) -> Answer:
    try:
        return read_answer((await client.call("call", key, method, *arguments))[wire.HEADER :])
    except Lost:
        raise EnvironmentFailure("error", f"{WORKER_DIED} in {method}") from None


async def _close(client: RpcClient, key: str) -> None:
    with suppress(Lost):
        await client.call("close", key)
