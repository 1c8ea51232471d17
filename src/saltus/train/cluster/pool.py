"""Ray actors of one kind, any of which can stand in for another."""

import asyncio
import itertools
import math
import time
from functools import partial
from typing import Any

import ray
from ray.exceptions import GetTimeoutError, RayActorError

from saltus.errors import SaltusError
from saltus.recipe.cluster import ClusterSettings
from saltus.rpc import Lost, RpcClient

CALLS_AT_ONCE = 100_000


class Pool:
    """The actors are spread over the nodes. Ray restarts one that dies."""

    def __init__(
        self, kind: type, count: int, arguments: tuple[Any, ...], settings: ClusterSettings, **options: Any
    ) -> None:
        self._name, self._patience = kind.__name__, settings.patience
        usual = {"max_restarts": -1, "max_concurrency": CALLS_AT_ONCE, "scheduling_strategy": "SPREAD"}
        # Ray places an actor that asks for nothing at random, whatever the strategy, so each asks for a byte.
        made: Any = ray.remote(**usual | {"num_cpus": settings.cpus, "memory": 1} | options)(kind)
        self.actors = [made.remote(*arguments) for _ in range(count)]
        self._clients = [RpcClient(partial(_exchange, actor), RayActorError) for actor in self.actors]

    def wait(self) -> None:
        try:
            ray.get([actor.__ray_ready__.remote() for actor in self.actors], timeout=self._patience)
        except GetTimeoutError:
            raise SaltusError(
                f"Ray did not start {len(self.actors)} of {self._name} within cluster.patience; "
                f"ask for fewer. It has free: {ray.available_resources()}"
            ) from None
        except RayActorError as error:
            raise SaltusError(f"a {self._name} could not start: {str(error).splitlines()[-1]}") from None

    async def call(self, place: int, method: str, *arguments: Any) -> tuple[RpcClient, Any]:
        """Call the actor at `place`, or another if it has died. Returns its client, and the result."""
        since = math.inf
        for turn in itertools.count(place):
            client = self._clients[turn % len(self._clients)]
            try:
                return client, await client.call(method, *arguments)
            except Lost:
                since = min(since, time.monotonic())
            if time.monotonic() - since > self._patience:
                break
            await asyncio.sleep(0.5 if (turn - place + 1) % len(self.actors) == 0 else 0)
        raise SaltusError(f"no {self._name} has answered within cluster.patience; look at Ray's logs")

    def close(self) -> None:
        for actor in self.actors:
            ray.kill(actor)


def _exchange(actor: Any, *arguments: Any) -> Any:
    return actor.exchange.remote(*arguments)
