"""A client for any OpenAI-compatible chat endpoint."""

import asyncio
import email.utils
import json
import os
import random
import re
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple, Self

import httpx
from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt

from saltus.errors import SaltusError, describe
from saltus.settings import Config

FIRST_WAIT, LONGEST_WAIT = 0.5, 60.0
SHORTEST_SECRET = 8
"""A shorter key is a placeholder, as local servers take, and may well occur in a reply."""
REFUSAL = re.compile("answered (400|413|422): ")
"""How the message of a `Refused` shows."""
OVERFLOW = re.compile(
    r"context[ _](length|window|size|limit)|(prompt|input) is too long|maximum (model|prompt) length"
    r"|max_model_len|exceeds the maximum number of tokens|`inputs` (tokens|must have less)"
    r"|reduce the length of the (messages|prompt|input)",
    re.IGNORECASE,
)
"""How servers say that a request does not fit in the model's context. They share no code for it."""
OUTAGES = 4
"""After this many requests in a row have used up their retries, the rest are not tried."""


class EndpointSettings(Config):
    model: str
    base_url: str | None = None
    """As in `http://127.0.0.1:8000/v1`."""
    key_variable: str | None = None
    """The environment variable that holds the API key. The key itself is never written anywhere."""
    concurrency: PositiveInt = 8
    timeout: PositiveFloat = 120.0
    retries: NonNegativeInt = 5
    options: dict[str, Any] = Field(default_factory=dict)
    """Laid over each request's body."""

    def check(self, table: str) -> None:
        if self.base_url is not None:
            try:
                url = httpx.URL(self.base_url)
            except httpx.InvalidURL:
                url = httpx.URL()
            if url.userinfo or url.query:
                raise SaltusError(
                    f"{table}.base_url is saved with the run; give secrets by {table}.key_variable"
                )
            if url.scheme not in ("http", "https") or not url.host:
                raise SaltusError(f"{table}.base_url should be like http://127.0.0.1:8000/v1")

    def key(self) -> str:
        """No message repeats the variable's name, in case it is the key itself."""
        key = os.environ.get(self.key_variable, "").strip() if self.key_variable else ""
        if self.key_variable and not re.fullmatch("[!-~]+", key):
            raise SaltusError("key_variable must name an environment variable that is set, to the key alone")
        return key


class Unavailable(Exception):
    """This request got no answer, though others may."""


class Refused(Unavailable):
    """Asking again would not help."""


class TooLong(Refused):
    """The prompt and a whole reply would not fit in the model's context."""


class Completion(NamedTuple):
    message: dict[str, Any]
    cut_off: bool
    prompt_tokens: int
    reply_tokens: int


class Endpoint:
    """Use it in `async with`."""

    def __init__(self, settings: EndpointSettings) -> None:
        self.settings, self._lanes = settings, asyncio.Semaphore(settings.concurrency)
        self._key = settings.key()
        self._outages: list[str] = []
        self._client = httpx.AsyncClient(
            base_url=settings.base_url or "",
            headers={"Content-Type": "application/json"}
            | ({"Authorization": f"Bearer {self._key}"} if self._key else {}),
            timeout=None,
            limits=httpx.Limits(max_connections=settings.concurrency),
        )

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *error: object) -> None:
        await self._client.aclose()

    async def chat(self, messages: Sequence[Mapping[str, Any]], **options: Any) -> dict[str, Any]:
        return (await self.complete(messages, **options)).message

    async def complete(self, messages: Sequence[Mapping[str, Any]], **options: Any) -> Completion:
        """A request that times out, is broken off, or gets 408, 429 or 5xx, is sent again."""
        body = {"model": self.settings.model, "messages": list(messages), **options, **self.settings.options}
        if "max_completion_tokens" in body:  # Models that want this name refuse the older one.
            body.pop("max_tokens", None)
        async with self._lanes:
            for tried in range(self.settings.retries + 1):
                if len(self._outages) >= OUTAGES:
                    raise Unavailable(self._outages[-1])
                asked_wait = None
                try:
                    async with asyncio.timeout(self.settings.timeout):
                        response = await self._client.post("chat/completions", content=json.dumps(body))
                except (httpx.RequestError, TimeoutError) as error:
                    trouble = f"gave no answer ({describe(error)})"
                else:
                    if _is_overflow(response):
                        raise TooLong(self._said(_refusal(response)))
                    if not _is_outage(response):
                        self._outages.clear()
                        return self._read(response)
                    trouble, asked_wait = _refusal(response), _retry_after(response)
                if tried < self.settings.retries:
                    backoff = FIRST_WAIT * 2**tried * random.uniform(0.75, 1)
                    await asyncio.sleep(min(backoff if asked_wait is None else asked_wait, LONGEST_WAIT))
        self._outages.append(self._said(trouble))
        raise Unavailable(self._outages[-1])

    def _read(self, response: httpx.Response) -> Completion:
        if response.status_code in (400, 422):  # This request is at fault.
            raise Refused(self._said(_refusal(response)))
        if not response.is_success:
            raise SaltusError(self._said(_refusal(response)) + "; check base_url, model and key_variable")
        with suppress(ValueError, LookupError, TypeError, AttributeError):
            body = json.loads(self._without_key(response.text, SHORTEST_SECRET))
            body = json.loads(json.dumps(body, ensure_ascii=False).encode(errors="replace"))  # No surrogates.
            choice, usage = body["choices"][0], body.get("usage") or {}
            message = choice["message"]
            names = [call["function"]["name"] for call in message.get("tool_calls") or ()]
            if isinstance(message.get("content"), str | None) and all(isinstance(n, str) for n in names):
                # Where a server gives no counts, a token is taken to be four bytes.
                asked = int(usage.get("prompt_tokens") or len(response.request.content) // 4)
                written = int(usage.get("completion_tokens") or len(json.dumps(message)) // 4)
                return Completion(message, choice.get("finish_reason") == "length", asked, written)
        raise Unavailable(self._said(f"sent no chat completion, but {response.text}"))

    def _said(self, trouble: str) -> str:
        return f"{self.settings.base_url} {' '.join(self._without_key(trouble).split()):.300}"

    def _without_key(self, text: str, shortest: int = 1) -> str:
        """Servers quote a key that they refuse, so it is taken out."""
        return text.replace(self._key, "<key>") if len(self._key) >= shortest else text


def _is_overflow(response: httpx.Response) -> bool:
    status = response.status_code
    return status == 413 or (status in (400, 422, 500) and bool(OVERFLOW.search(response.text)))


def _is_outage(response: httpx.Response) -> bool:
    """Some gateways and servers answer 200 for a reply that they broke off."""
    with suppress(ValueError, LookupError, TypeError):
        if response.json()["choices"][0]["finish_reason"] in ("error", "abort"):
            return True
    return response.status_code in (408, 429) or response.is_server_error


def _refusal(response: httpx.Response) -> str:
    return f"answered {response.status_code}: {response.text}"


def _retry_after(response: httpx.Response) -> float | None:
    """The header is in seconds, or a date."""
    header = response.headers.get("retry-after", "")
    with suppress(ValueError):
        return max(0, float(header))
    with suppress(ValueError):
        return max(0, email.utils.parsedate_to_datetime(header).timestamp() - time.time())
    return None
