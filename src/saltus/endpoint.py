"""A client for any OpenAI-compatible chat endpoint."""

import asyncio
import json
import os
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple, Self

import httpx
from httpx_retries import Retry
from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt

from saltus.errors import SaltusError, describe
from saltus.settings import Config

FIRST_WAIT, LONGEST_WAIT = 0.5, 60.0
"""Seconds before the first retry, and the cap on the exponential backoff and on `Retry-After`."""
SHORTEST_SECRET = 8
"""A shorter API key is a placeholder for a local server, so it is not redacted from replies."""
REFUSAL = re.compile("answered (400|413|422): ")
"""This pattern matches the message of a `Refused` error."""
OVERFLOW = re.compile(
    r"context[ _](length|window|size|limit)|(prompt|input) is too long|maximum (model|prompt) length"
    r"|max_model_len|exceeds the maximum number of tokens|`inputs` (tokens|must have less)"
    r"|reduce the length of the (messages|prompt|input)",
    re.IGNORECASE,
)
"""This pattern matches servers' context-length errors, for which there is no standard code."""
OUTAGES = 4
"""The circuit breaker opens after this many consecutive requests have used up their retries."""


class EndpointSettings(Config):
    """The address of an OpenAI-compatible server, and the limits on requests to it."""

    model: str
    base_url: str | None = None
    """The root of the API, such as `http://127.0.0.1:8000/v1`."""
    key_variable: str | None = None
    """The environment variable that holds the API key. The key itself is never written anywhere."""
    concurrency: PositiveInt = 8
    """The most requests at once."""
    timeout: PositiveFloat = 120.0
    """Seconds for each request."""
    retries: NonNegativeInt = 5
    """How often a request that fails is tried again."""
    options: dict[str, Any] = Field(default_factory=dict)
    """Extra fields for each request's body, which override those that Saltus sets."""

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
        """Read the API key. No message repeats the variable's name, in case that is the key itself."""
        key = os.environ.get(self.key_variable, "").strip() if self.key_variable else ""
        if self.key_variable and not re.fullmatch("[!-~]+", key):
            raise SaltusError("key_variable must name an environment variable that is set, to the key alone")
        return key


class Unavailable(Exception):
    """One request failed, though later ones may succeed."""


class Refused(Unavailable):
    """The server rejected the request itself, so a retry would not help."""


class TooLong(Refused):
    """The prompt and a whole reply would not fit in the model's context."""


class Completion(NamedTuple):
    """The assistant's message, whether it hit the token limit, and the token usage."""

    message: dict[str, Any]
    cut_off: bool
    prompt_tokens: int
    reply_tokens: int


class Endpoint:
    """An async chat client with retries and bounded concurrency. Use it in `async with`."""

    def __init__(self, settings: EndpointSettings) -> None:
        self.settings, self._semaphore = settings, asyncio.Semaphore(settings.concurrency)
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
        """Send one request. A timeout, an aborted reply, and status 408, 429 or 5xx are retried."""
        body = {"model": self.settings.model, "messages": list(messages), **options, **self.settings.options}
        if "max_completion_tokens" in body:  # Models that want this name refuse the older one.
            body.pop("max_tokens", None)
        retry = Retry(
            self.settings.retries,
            backoff_factor=FIRST_WAIT / 2,
            backoff_jitter=0.25,
            max_backoff_wait=LONGEST_WAIT,
        )
        async with self._semaphore:
            while True:
                if len(self._outages) >= OUTAGES:
                    raise Unavailable(self._outages[-1])
                failure: httpx.Response | Exception
                try:
                    async with asyncio.timeout(self.settings.timeout):
                        response = await self._client.post("chat/completions", content=json.dumps(body))
                except (httpx.RequestError, TimeoutError) as error:
                    failure, problem = error, f"gave no answer ({describe(error)})"
                else:
                    if _is_overflow(response):
                        raise TooLong(self._error_text(_refusal(response)))
                    if not _is_outage(response):
                        self._outages.clear()
                        return self._read(response)
                    failure, problem = response, _refusal(response)
                if retry.is_exhausted():
                    break
                retry = retry.increment()
                await retry.asleep(failure)
        self._outages.append(self._error_text(problem))
        raise Unavailable(self._outages[-1])

    def _read(self, response: httpx.Response) -> Completion:
        if response.status_code in (400, 422):  # This request is at fault.
            raise Refused(self._error_text(_refusal(response)))
        if not response.is_success:
            raise SaltusError(
                self._error_text(_refusal(response)) + "; check base_url, model and key_variable"
            )
        with suppress(ValueError, LookupError, TypeError, AttributeError):
            body = json.loads(self._without_key(response.text, SHORTEST_SECRET))
            body = json.loads(json.dumps(body, ensure_ascii=False).encode(errors="replace"))  # No surrogates.
            choice, usage = body["choices"][0], body.get("usage") or {}
            message = choice["message"]
            names = [call["function"]["name"] for call in message.get("tool_calls") or ()]
            if isinstance(message.get("content"), str | None) and all(isinstance(n, str) for n in names):
                # Where a server gives no counts, a token is taken to be four bytes.
                prompt_tokens = int(usage.get("prompt_tokens") or len(response.request.content) // 4)
                reply_tokens = int(usage.get("completion_tokens") or len(json.dumps(message)) // 4)
                return Completion(
                    message, choice.get("finish_reason") == "length", prompt_tokens, reply_tokens
                )
        raise Unavailable(self._error_text(f"sent no chat completion, but {response.text}"))

    def _error_text(self, problem: str) -> str:
        return f"{self.settings.base_url} {' '.join(self._without_key(problem).split()):.300}"

    def _without_key(self, text: str, shortest: int = 1) -> str:
        """Redact the API key, which servers quote when they reject it."""
        return text.replace(self._key, "<key>") if len(self._key) >= shortest else text


def _is_overflow(response: httpx.Response) -> bool:
    status = response.status_code
    return status == 413 or (status in (400, 422, 500) and bool(OVERFLOW.search(response.text)))


def _is_outage(response: httpx.Response) -> bool:
    """Decide whether to retry. Some gateways and servers answer 200 for a reply that they aborted."""
    with suppress(ValueError, LookupError, TypeError):
        if response.json()["choices"][0]["finish_reason"] in ("error", "abort"):
            return True
    return response.status_code in (408, 429) or response.is_server_error


def _refusal(response: httpx.Response) -> str:
    return f"answered {response.status_code}: {response.text}"
