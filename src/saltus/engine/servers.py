"""vLLM or SGLang as the sampler. New weights reach it through a folder that it can read."""

import asyncio
import logging
import math
import secrets
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

import httpx
import torch

from saltus import files
from saltus.aio import gather, run_sync
from saltus.engine.generation import DIVERGED, Generation, Request
from saltus.engine.remote import Samplers
from saltus.engine.server_protocols import DIALECTS, Post, Written
from saltus.errors import SaltusError, describe
from saltus.records import SAMPLED, Call

if TYPE_CHECKING:
    from saltus.engine.engine import Engine

log = logging.getLogger("saltus")

PAUSE = 0.5
"""Seconds before a request is sent again."""
CLOSING = 20.0
"""The most seconds that a silent server is waited for once the run is over."""


class Servers(Samplers):
    """With `sleeps`, they give up their GPU's memory whenever nothing is being sampled."""

    def __init__(
        self,
        engine: "Engine",
        kind: str,
        urls: Sequence[str],
        folder: Path,
        temperature: float,
        max_gap: float,
        key: str = "",
        sleeps: bool = False,
        patience: float = 120.0,
    ) -> None:
        super().__init__(engine, len(urls), temperature, max_gap)
        self._dialect, self._urls, self._folder = DIALECTS[kind], [url.rstrip("/") for url in urls], folder
        self._key, self._sleeps, self._patience = key, sleeps, patience
        self._client = httpx.AsyncClient(
            headers={"Authorization": f"Bearer {key}"} if key else {},
            timeout=None,
            limits=httpx.Limits(max_connections=None),
        )
        self._name, self._asleep = "", sleeps  # A run that was killed may have left them asleep.
        self._closing = False
        self._awaited: set[int] = set()
        self._heard = [-math.inf] * len(urls)
        """When each last answered anything."""
        self._replies = Counter[str]()
        """How many are in progress, under each name that the servers have."""
        self._open = asyncio.Event()

    def publish(self) -> None:
        # A name is never used twice, by this run or another, so nothing cached under it can be stale.
        name = f"saltus-{secrets.token_hex(4)}-{self.engine.version}"
        save = self.engine.save_weights if self.engine.has_adapter else self.engine.save
        save(self._folder / name)
        run_sync(self._switch(name, str((self._folder / name).resolve())))

    async def _switch(self, name: str, path: str) -> None:
        if self.engine.has_adapter:
            await self._tell(
                (f"{self._dialect.prefix}/load_lora_adapter", {"lora_name": name, "lora_path": path})
            )
        else:
            self._open.clear()
            while self._replies.total():  # They finish under the weights that began them.
                await asyncio.sleep(0.01)
            await self._tell(self._dialect.load_model(name, path))
        self._name, self.version, self._replies[name] = name, self.engine.version, 0
        self._open.set()
        for old in [old for old, count in self._replies.items() if not count and old != name]:
            await self._drop(old)

    async def _drop(self, name: str) -> None:
        del self._replies[name]
        if self.engine.has_adapter:
            await self._tell((f"{self._dialect.prefix}/unload_lora_adapter", {"lora_name": name}))
        files.remove(self._folder / name)

    async def ask(self, place: int, request: Request) -> Call:
        if request.schema or (request.choices and not self._dialect.takes_choices):
            raise SaltusError(
                f"this server cannot confine a reply to {'choices' if request.choices else 'a schema'} and "
                "give its exact probabilities; use cluster.samplers (for choices, vLLM will do, or set "
                "agent.use_choices = false)"
            )
        return await (self._choose if request.choices else self._generate)(place, request)

    async def _choose(self, place: int, request: Request) -> Call:
        """One request for each token that decides. A grammar would allow spellings that training does not."""
        template, version = self.engine.template, self.version or 0
        generation = Generation(request, template.end_tokens, template.decode)
        while not generation.done:
            allowed, seed = tuple((token,) for token in generation.allowed), generation.random.getrandbits(63)
            step = await self._generate(
                place, Request(tuple(generation.tokens), seed, 1, request.temperature, allowed)
            )
            if step.reply not in allowed:
                raise SaltusError(f"{self._urls[place]} ignores allowed_token_ids; check its version")
            generation.append(step.reply[0], step.logprobs[0])
        return replace(generation.call(version), signals={})

    async def _generate(self, place: int, request: Request) -> Call:
        template, began = self.engine.template, time.monotonic()
        while True:
            await self._open.wait()
            name, version = self._name, self.version or 0
            self._replies[name] += 1
            try:
                post = self._dialect.generate(request, template.end_tokens, name, self.engine.has_adapter)
                response = await self._post(place, post, may_restart=self.engine.has_adapter)
                ids, logprobs, ending = self._read(place, response)
            finally:
                self._replies[name] -= 1
            if ending != "abort":
                break
            if time.monotonic() - began > self._patience:
                raise SaltusError(f"{self._urls[place]} keeps aborting a request; look at its log")
            await asyncio.sleep(PAUSE)
        reply = tuple(ids)
        return Call(
            request.prompt,
            reply,
            SAMPLED * len(reply),
            tuple(logprobs),
            template.decode(template.without_end(reply)),
            request.temperature,
            cut_off=ending == "length" and reply[-1] not in template.end_tokens,
            version=version,
        )

    def _read(self, place: int, response: httpx.Response) -> Written:
        with suppress(ValueError, LookupError, TypeError):
            ids, logprobs, ending = written = self._dialect.read(response.json())
            if not math.isfinite(sum(logprobs)):
                raise SaltusError(DIVERGED)
            if ending == "abort" or 0 < len(ids) == len(logprobs):
                return written
        text = self._without_key(response.text)
        raise SaltusError(
            f"{self._urls[place]} sent no token ids with their log-probabilities, but {text:.200}; "
            "check cluster.server and the server's version"
        )

    def _without_key(self, text: str) -> str:
        return text.replace(self._key, "<key>") if self._key else text

    async def _tell(self, post: Post) -> None:
        await gather(self._post(place, post) for place in range(self.count))

    async def _post(self, place: int, post: Post, may_restart: bool = True) -> httpx.Response:
        """A server that is busy, paused or out of reach is asked again, for `patience` seconds."""
        url, since = self._urls[place] + post[0], math.inf
        while True:
            try:
                response = await self._send(place, post)
            except httpx.RequestError as error:
                # Started again, it would refuse a lost adapter, but answer from its first whole weights.
                if isinstance(error, httpx.ConnectError) and not may_restart:
                    raise SaltusError(
                        f"{self._urls[place]} has gone, and with it the run's weights ({describe(error)}); "
                        "start it again, and then --resume"
                    ) from None
                trouble, final = f"gave no answer ({describe(error)})", False
            else:
                if response.is_success:
                    self._awaited.discard(place)
                    return response
                trouble = f"answered {response.status_code}: {' '.join(response.text.split())}"
                final = response.status_code not in (429, 502, 503)
            since, trouble = min(since, time.monotonic()), self._without_key(trouble)
            if final or self._closing or time.monotonic() - since > self._patience:
                raise SaltusError(f"{url} {trouble:.300}; docs/scaling.md has the flags to start it with")
            if place not in self._awaited:
                self._awaited.add(place)
                log.warning("%s %.300s; trying again for %g s", url, trouble, self._patience)
            await asyncio.sleep(PAUSE)

    async def _send(self, place: int, post: Post) -> httpx.Response:
        """A request may queue for as long as the server answers others, and then `patience` seconds more."""
        url, sent = self._urls[place] + post[0], time.monotonic()
        sending = asyncio.create_task(self._client.post(url, json=post[1]))
        try:
            while not sending.done():
                if (left := max(sent, self._heard[place]) + self._patience - time.monotonic()) <= 0:
                    raise SaltusError(
                        f"{url} has answered nothing for {self._patience:g} s; look at its log, or raise "
                        "cluster.patience if it is only slow, and then --resume"
                    )
                await asyncio.wait([sending], timeout=left)
        finally:
            sending.cancel()
        response = sending.result()
        self._heard[place] = time.monotonic()
        return response

    @contextmanager
    def awake(self) -> Iterator[None]:
        self._wake()
        yield
        if self._sleeps:
            self._asleep = True  # First, so that they are woken even if this is cut short.
            run_sync(self._tell(self._dialect.sleep))

    def _wake(self) -> None:
        if self._asleep:
            self.engine.states.clear()
            torch.cuda.empty_cache()
            run_sync(self._tell(self._dialect.wake))
            self._asleep = False

    def close(self) -> None:
        """Leave the servers awake, and without our adapters, if they are still there."""
        self._closing, self._patience = True, min(self._patience, CLOSING)
        with suppress(SaltusError):
            self._wake()
            for name in list(self._replies):
                run_sync(self._drop(name))
        run_sync(self._client.aclose())
        files.remove(self._folder)
