"""Models behind an endpoint that are part of an environment: a customer, or a judge."""

import asyncio
from collections.abc import Mapping, Sequence
from functools import cache, partial
from typing import Annotated, Any

import pydantic

from saltus.endpoint import Endpoint, EndpointSettings, Unavailable
from saltus.envs.tools.functions import complaints
from saltus.errors import SaltusError


def endpoint_settings(table: str, given: Any) -> EndpointSettings:
    """As a setting's validator, this runs before a recipe is saved. No refusal repeats a value."""
    try:
        settings = EndpointSettings.model_validate(given)
    except pydantic.ValidationError as error:
        raise SaltusError(
            f"{table} is a table with model, base_url and key_variable; {complaints(error).lstrip(': ')}"
        ) from None
    if not settings.base_url:
        raise SaltusError(f"{table}.base_url is missing; it should be like http://127.0.0.1:8000/v1")
    settings.check(table)
    settings.key()
    return settings


Judging = Annotated[EndpointSettings, pydantic.BeforeValidator(partial(endpoint_settings, "env.judge"))]


async def ask(settings: EndpointSettings, messages: Sequence[Mapping[str, Any]]) -> str:
    """The reply without its reasoning. Raises `Unavailable` if there is none."""
    lanes = _lanes(asyncio.get_running_loop(), settings.base_url, settings.concurrency)
    # A client for each request, since one that has met several outages never tries again.
    async with lanes, Endpoint(settings) as endpoint:
        reply = await endpoint.complete(messages, temperature=0)
    text = (reply.message.get("content") or "").rpartition("</think>")[2].strip()
    if reply.cut_off or not text:
        raise Unavailable(
            f"{settings.base_url} sent a reply that was {'cut off' if reply.cut_off else 'empty'}"
        )
    return text


@cache
def _lanes(loop: asyncio.AbstractEventLoop, url: str | None, count: int) -> asyncio.Semaphore:
    """Shared by all episodes."""
    return asyncio.Semaphore(count)
