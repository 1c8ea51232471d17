"""Sampling in small pieces, so that no long prompt or reply keeps the model from other requests."""

import asyncio
import time
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import replace

import numpy as np

from saltus.engine import Engine
from saltus.engine.cache import TreeCache
from saltus.engine.generation import Request
from saltus.records import Call, Ids
from saltus.seeds import wide

PIECE_TOKENS = 64
"""The most that a reply writes at a time. The cache reserves room only for these."""
LONGEST_REST = 1.0
"""In seconds."""


class Sharing:
    """With `take_turns`, each piece queues anew, since two adapters cannot share a pass."""

    def __init__(self, engine: Engine, take_turns: bool = False) -> None:
        self._engine, self._take_turns = engine, take_turns
        self._reading = asyncio.Lock()
        self._writing = 0

    async def sample(self, request: Request, watch: Callable[[Ids], object]) -> Call:
        with self._engine.stream() as stream:
            request = replace(request, stream=stream)
            await self._read_prompt(request)
            self._writing += 1
            try:
                return await (self._piece(request) if request.choices else self._write(request, watch))
            finally:
                self._writing -= 1

    async def _read_prompt(self, request: Request) -> None:
        """Bring all but the end of a long prompt into the cache, a pass at a time."""
        engine, prompt = self._engine, request.prompt
        if not isinstance(cache := engine.states, TreeCache) or len(prompt) <= self._pass_tokens():
            return

        def cached() -> int:
            return cache.trie.first_undone(np.array(cache.trie.find(prompt)), cache.network.layers.stop)

        done = await engine.compute(cached, request.stream, request.adapter)
        while len(prompt) - done > self._pass_tokens():
            async with self._reading:
                done, began = min(done + self._pass_tokens(), len(prompt) - 1), time.monotonic()
                await self._piece(replace(request, prompt=prompt[:done], max_tokens=1, choices=None))
                if self._writing:  # Those replies gained one token in that pass, so they get as long again.
                    await asyncio.sleep(min(time.monotonic() - began, LONGEST_REST))

    def _pass_tokens(self) -> int:
        """Less than a whole pass, for the sake of a request that arrives during it."""
        return max(1, self._engine.budgets.batch_tokens // (4 if self._writing else 2))

    async def _write(self, request: Request, watch: Callable[[Ids], object]) -> Call:
        template, call = self._engine.template, Call(request.prompt, (), "", cut_off=True)
        while call.cut_off and (left := request.max_tokens - len(call.reply)):
            written, prompt = call.reply, request.prompt + call.reply
            # A model that runs row by row reads its prompt again for each piece, so its pieces are longer.
            size = PIECE_TOKENS if self._engine.shares_prefixes else max(PIECE_TOKENS, len(prompt))
            seed = wide(request.seed, len(written)) if written else request.seed
            piece = await self._piece(
                replace(request, prompt=prompt, seed=seed, max_tokens=min(size, left)),
                lambda more, written=written: watch(written + more),  # type: ignore[misc]
            )
            reply = written + piece.reply
            text = template.decode(template.without_end(reply))
            stopped = any(stop in text for stop in request.stop)  # It may lie across two pieces.
            call = Call(
                request.prompt,
                reply,
                call.origins + piece.origins,
                call.logprobs + piece.logprobs,
                text,
                cut_off=piece.cut_off and not stopped,
            )
        return call

    async def _piece(self, request: Request, watch: Callable[[Ids], object] | None = None) -> Call:
        with self._engine.stream() if self._take_turns else nullcontext(request.stream) as stream:
            return await self._engine.sample(replace(request, stream=stream), watch)
