"""Chat messages as OpenAI, Anthropic, ShareGPT, tau-bench and Inspect spell them."""

import base64
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from saltus.logs import fields
from saltus.logs.formats.turns import Utterance
from saltus.logs.scan import DEMONSTRATION
from saltus.logs.values import as_flag, as_list, as_object, as_string, each, expected
from saltus.records import Content, Image, joined
from saltus.toolcalls import ToolCall

_SYSTEM = {"system", "developer"}
_USER = {"user", "human", "environment", "env"}
_TOOL = {"tool", "function", "observation", "function_response", "ipython"}
_ASSISTANT = {"assistant", "gpt", "ai", "model", "agent", "bot", "function_call"}


def turns_at(record: Any, path: str) -> list[Utterance]:
    """The turns of the list of messages at a path."""
    return fields.read(record, path, turns_of)


def turns_of(messages: Any) -> list[Utterance]:
    listed = [] if messages is None else as_list(fields.unpacked(messages))
    said = each(listed, lambda message: list(_turns(as_object(fields.unpacked(message)))))
    return [turn for turns in said for turn in turns]


def content_of(value: Any) -> Content:
    if isinstance(value, list):
        return joined(map(_part, value))
    return as_string(value)


def calls_of(value: Any) -> tuple[ToolCall, ...]:
    listed = fields.unpacked(value) or []
    return tuple(map(_call, listed if isinstance(listed, list) else [listed]))


def _turns(message: dict[str, Any]) -> Iterator[Utterance]:
    spoken = message.get("role", message.get("from"))
    role, content = as_string(spoken).strip().lower(), message.get("content", message.get("value"))
    if role in _ASSISTANT:
        yield _reply(message, role, content)
    elif role in _SYSTEM:
        yield Utterance("system", content_of(content))
    elif role in _TOOL:
        error = message.get("error")
        failed = bool(error or message.get("is_error")) or message.get("status") == "error"
        said = content_of(content) or as_string(fields.get(error, "message"))
        yield Utterance("tool", said, failed=failed)
    elif role in _USER:
        for part in _parts(content):
            if _kind(part) == "tool_result":
                yield Utterance("tool", content_of(part.get("content")), failed=bool(part.get("is_error")))
            else:
                yield Utterance("user", _part(part))
    else:
        raise expected("system, user, assistant or tool", spoken).within(".role")


def _reply(message: dict[str, Any], role: str, content: Any) -> Utterance:
    calls = list(
        fields.read(message, "tool_calls", calls_of) + fields.read(message, "function_call", calls_of)
    )
    reasoning = [as_string(message.get("reasoning_content") or message.get("reasoning"))]
    said: list[Content] = []
    if role == "function_call":
        calls += calls_of(content)
    else:
        for part in _parts(message.get("refusal") or content):
            if (kind := _kind(part)) == "tool_use":
                calls.append(_call(part))
            elif kind in ("thinking", "reasoning", "redacted_thinking"):
                reasoning.append("" if part.get("redacted") else as_string(part.get(kind)))
            else:
                said.append(_part(part))
    is_shown = (
        as_flag(message.get("is_demo")) or message.get("weight") == 0 or message.get("source") == "input"
    )
    return Utterance(
        "assistant",
        joined(said),
        tuple(calls),
        "\n".join(filter(None, reasoning)),
        actor=DEMONSTRATION if is_shown else None,
    )


def _call(value: Any) -> ToolCall:
    call = as_object(fields.unpacked(value))
    if isinstance(function := fields.unpacked(call.get("function")), dict):
        call = function
    name = call.get("name") or call.get("function") or call.get("function_name")
    if not isinstance(name, str):
        raise expected("a tool call with a name", value)
    arguments = fields.get(call, fields.first(call, ("arguments", "input", "kwargs", "args", "parameters")))
    return ToolCall(name, {} if arguments in (None, "") else fields.unpacked(arguments))


def _parts(content: Any) -> list[Any]:
    return content if isinstance(content, list) else [as_string(content)]


def _kind(part: Any) -> Any:
    return part.get("type") if isinstance(part, dict) else None


def _part(part: Any) -> Content:
    """A part that is neither text nor a picture stays as its JSON. No address in it is ever opened."""
    if isinstance(part, dict):
        if isinstance(part.get("text"), str):
            return part["text"]
        if _kind(part) in ("image", "image_url", "input_image") and (image := _image(part)):
            return (image,)
    return as_string(part)


def _image(part: dict[str, Any]) -> Image | None:
    address = as_string(fields.get(part, fields.first(part, ("image_url.url", "image_url", "image"))))
    if address.startswith("data:"):
        media_type, _, data = address.removeprefix("data:").partition(";base64,")
    else:
        media_type, data = (as_string(fields.get(part, f"source.{key}")) for key in ("media_type", "data"))
    with suppress(ValueError):
        if data and media_type.startswith("image/"):
            return Image(base64.b64decode(data, validate=True), media_type)
    return None
