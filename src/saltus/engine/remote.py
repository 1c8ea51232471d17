"""Samplers outside this process, which are kept in step with the engine's weights."""

import math
from abc import ABC, abstractmethod
from collections import OrderedDict
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import TYPE_CHECKING

import torch

from saltus.aio import gather, run_sync
from saltus.engine.generation import DIVERGED, Request
from saltus.errors import SaltusError
from saltus.records import Call
from saltus.seeds import derive

if TYPE_CHECKING:
    from saltus.engine.engine import Engine

PROBE = [{"role": "user", "content": "Say anything."}]
PROBE_TOKENS = 24
"""Rounding moves a single token by up to a third of a nat, so a mean of a few would raise false alarms."""
REMEMBERED_STREAMS = 2**14
SLACK = 16
"""How many more replies than the idlest a sampler may have in progress, and still be given a new episode."""


class Samplers(ABC):
    """`count` of them. `max_gap` is how far their log-probabilities may be from the trainer's."""

    def __init__(self, engine: "Engine", count: int, temperature: float, max_gap: float) -> None:
        self.engine, self.count, self._max_gap = engine, count, max_gap
        self.version: int | None = None
        """That of the weights which they have."""
        self.gap = 0.0
        prompt = engine.template.encode(engine.template.render(PROBE), opening=True)
        self._probe = Request(prompt, 0, PROBE_TOKENS, temperature)
        self._probed: dict[int, tuple[Call, float]] = {}
        self._places: OrderedDict[int, int] = OrderedDict()
        self._busy = [0] * count

    @abstractmethod
    def publish(self) -> None:
        """Give them the engine's weights, and set `version`. Replies may be in progress."""

    @abstractmethod
    async def ask(self, place: int, request: Request) -> Call: ...

    @contextmanager
    def awake(self) -> Iterator[None]:
        yield

    @contextmanager
    def ready(self) -> Iterator[None]:
        with self.awake():
            if self.version != self.engine.version:
                self.publish()
                self._check()
            yield

    async def sample(self, request: Request) -> Call:
        """Episodes that begin alike go to one sampler, and stay there, since it has their prefix."""
        if request.adapter or min(request.prompt) < 0:
            raise SaltusError(
                "images and an episode's own weights need the local sampler; leave out [cluster]"
            )
        if (place := self._places.get(request.stream)) is None:
            place, least = derive(request.prompt) % self.count, min(self._busy)
            if self._busy[place] >= least + SLACK:  # In many games, every task begins alike.
                place = self._busy.index(least)
            self._places[request.stream] = place
        if len(self._places) > REMEMBERED_STREAMS:
            self._places.popitem(last=False)
        self._busy[place] += 1
        try:
            return await self.ask(place, request)
        finally:
            self._busy[place] -= 1

    async def _ask_probe(self, place: int) -> Call:
        """A reply of `PROBE_TOKENS`, which goes on past any end token."""
        call = await self.ask(place, self._probe)
        while left := PROBE_TOKENS - len(call.reply):
            rest = await self.ask(
                place, replace(self._probe, prompt=call.prompt + call.reply, max_tokens=left)
            )
            reply, origins = call.reply + rest.reply, call.origins + rest.origins
            call = replace(call, reply=reply, origins=origins, logprobs=call.logprobs + rest.logprobs)
        return call

    @torch.no_grad()
    def _check(self) -> None:
        """Each answers one fixed request, which the trainer then scores."""
        calls = run_sync(gather(map(self._ask_probe, range(self.count))))
        for place, call in enumerate(calls):
            gap = float((self.engine.score([call]).logprobs.cpu() - torch.tensor(call.logprobs)).abs().mean())
            if not math.isfinite(gap):
                raise SaltusError(DIVERGED)
            before, was = self._probed.get(place, (None, 0.0))
            # A small step hides in the rounding between two engines, but not in an answer that never moved.
            unmoved = before and before.logprobs == call.logprobs and gap > 2 * was + 1e-4
            if unmoved or gap > self._max_gap:
                cause = (
                    "so the update did not arrive; look at its log, and then --resume"
                    if before
                    else "so it has another model, or ignores the temperature (vLLM needs "
                    "--logprobs-mode processed_logprobs); or raise cluster.max_gap"
                )
                raise SaltusError(f"sampler {place + 1} is {gap:.2g} nats a token from the trainer, {cause}")
            self._probed[place] = call, was if before and before.logprobs == call.logprobs else gap
            self.gap = max(self.gap, gap) if place else gap
