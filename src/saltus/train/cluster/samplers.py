"""Our own engine as the sampler, on Ray's workers."""

import asyncio
import os
import threading
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from dataclasses import replace
from typing import Any

import ray
import torch

from saltus.aio import event_loop
from saltus.engine import Engine
from saltus.engine.distributed.remote import Samplers
from saltus.engine.generation import Request
from saltus.records import Call
from saltus.rpc import RpcServer
from saltus.train.cluster.pool import Pool


class SamplerWorker(RpcServer):
    """Each request says which weights are current, so one that has been started again catches up unasked."""

    def __init__(self, load: Callable[[], Engine], home: str | None) -> None:
        super().__init__()
        os.environ.update({"HOME": home} if home else {})
        self._engine, self._updating = load(), asyncio.Lock()
        self._engine.version = -1
        started, self._stopped = threading.Event(), Future[None]()

        async def idle() -> None:
            started.set()
            await asyncio.Event().wait()

        def serve() -> None:
            try:
                self._engine.run(idle())
            except Exception as error:
                self._stopped.set_exception(error)

        threading.Thread(target=serve, daemon=True).start()
        started.wait()
        self._asked: set[Future[Call]] = set()
        self._stopped.add_done_callback(lambda _: [asked.cancel() for asked in list(self._asked)])

    async def sample(self, request: Request, version: int, weights: Any) -> Call:
        """`weights` is a reference, which is fetched only if they are new."""
        if self._stopped.done():
            self._stopped.result()
        asked = asyncio.run_coroutine_threadsafe(self._sample(request, version, weights), event_loop())
        self._asked.add(asked)
        try:
            return await asyncio.wrap_future(asked)
        except asyncio.CancelledError:
            raise (self._stopped.done() and self._stopped.exception()) or asyncio.CancelledError from None
        finally:
            self._asked.discard(asked)

    async def _sample(self, request: Request, version: int, weights: Any) -> Call:
        engine = self._engine
        async with self._updating:
            if engine.version < version:
                tensors = await weights
                await engine.compute(lambda: self._take(tensors, version))
        began = engine.version  # Newer weights may finish the reply. Each token's probability is still exact.
        with engine.stream() as stream:
            return replace(await engine.sample(replace(request, stream=stream)), version=began)

    @torch.no_grad()
    def _take(self, weights: Mapping[str, Any], version: int) -> None:
        for name, parameter in self._engine.parameters.items():
            parameter.copy_(torch.tensor(weights[name]))
        self._engine.weights_changed()
        self._engine.version = version


class RaySamplers(Samplers):
    def __init__(self, engine: Engine, pool: Pool, temperature: float, max_gap: float) -> None:
        super().__init__(engine, len(pool.actors), temperature, max_gap)
        self._pool = pool

    def publish(self) -> None:
        # Ray passes NumPy's arrays through shared memory.
        weights = ray.put({name: tensor.numpy() for name, tensor in self.engine.state_dict().items()})
        self._current = self.engine.version, weights
        self.version = self.engine.version

    async def ask(self, place: int, request: Request) -> Call:
        return (await self._pool.call(place, "sample", request, *self._current))[1]
