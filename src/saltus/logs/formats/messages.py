"""Parses chat messages as OpenAI, Anthropic, ShareGPT, tau-bench and Inspect write them."""

import base64
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import groupby
from typing import Any, Literal

from saltus.logs import fields, marks
from saltus.logs.containers.json_records import is_message
from saltus.logs.formats.turns import Utterance
from saltus.logs.scan import DEMONSTRATION
from saltus.logs.values import as_flag, as_list, as_object, as_string, each, expected
from saltus.records import Content, Image, images_in, joined
from saltus.toolcalls import ToolCall

_SYSTEM = {"system", "developer"}
_USER = {"user", "human", "environment", "env"}
_TOOL = {"tool", "function", "observation", "function_response", "ipython"}
_ASSISTANT = {"assistant", "gpt", "ai", "model", "agent", "bot", "function_call"}
_THINKING = ("thinking", "reasoning", "redacted_thinking")
_IMAGES = ("image", "image_url", "input_image")
_PARTS = ("text", "input_text", "output_text", *_IMAGES, "audio", "input_audio", "video", "document", "file")
_CALL_ID = ("tool_call_id", "tool_use_id", "call_id", "source_call_id")


def turns_at(record: Any, path: str) -> list[Utterance]:
    """Parse the list of messages at a path."""
    return fields.read(record, path, turns_of)


def turns_of(messages: Any) -> list[Utterance]:
    listed = [] if messages is None else as_list(fields.unpacked(messages))
    per_message = each(listed, lambda message: list(_turns(as_object(fields.unpacked(message)))))
    return [turn for turns in per_message for turn in turns]


def turns_in_cell(record: dict[str, Any], name: str, role: Literal["user", "assistant"]) -> list[Utterance]:
    """Parse a column that holds either messages, or one text of `role`, which may itself be JSON."""
    cell = record.get(name)
    listed = [cell] if is_message(cell) else fields.unpacked(cell)
    if isinstance(listed, list) and listed and is_message(fields.unpacked(listed[0])):
        return fields.read({name: listed}, name, turns_of)
    if marks.is_empty(cell):
        return []
    return [Utterance(role, as_string(cell), fault=marks.structure_in(name, cell))]


def system_of(record: dict[str, Any], turns: Sequence[Utterance], prefix: str = "") -> list[Utterance]:
    """Return the system prompt from a record's separate field, unless the turns already open with it."""
    cells = (fields.get(record, path) for path in (f"{prefix}system", "system", "system_prompt"))
    if (cell := next((cell for cell in cells if not marks.is_empty(cell)), None)) is None:
        return []
    system = utterance("system", cell)
    return [] if system in turns[:1] else [system]


def utterance(
    role: Literal["system", "user", "assistant"], content: Any, fault: str | None = None
) -> Utterance:
    parts = _parts(content)
    return Utterance(role, joined(map(_part, parts)), fault=fault or _fault(parts))


def result_of(message: dict[str, Any]) -> Utterance:
    """Parse a tool's result. Structured data, as opposed to content parts, is kept as JSON text."""
    content, error = message.get("content", message.get("value")), message.get("error")
    listed = content if isinstance(content, list) else []
    parts = listed if any(_kind(part) in _PARTS for part in listed) else [as_string(content)]
    names = (message.get(key) for key in ("name", "function", "tool_name", "id"))
    return Utterance(
        "tool",
        joined(map(_part, parts)) or as_string(fields.get(error, "message") or error or None),
        failed=bool(error or message.get("is_error")) or message.get("status") == "error",
        ids=(as_string(fields.get(message, fields.first(message, _CALL_ID))),),
        name=next((name for name in names if name and isinstance(name, str)), ""),
        fault=_fault(parts) or _message_fault(message),
    )


def calls_of(value: Any) -> tuple[ToolCall, ...]:
    return tuple(map(_call, _listed(value)))


def ids_of(calls: Any) -> tuple[str, ...]:
    return tuple(
        as_string(fields.get(call, fields.first(call, (*_CALL_ID, "id")))) for call in _listed(calls)
    )


def _listed(value: Any) -> list[Any]:
    listed = fields.unpacked(value) or []
    return listed if isinstance(listed, list) else [listed]


def _turns(message: dict[str, Any]) -> Iterator[Utterance]:
    spoken = message.get("role", message.get("from"))
    role, content = as_string(spoken).strip().lower(), message.get("content", message.get("value"))
    if role in _ASSISTANT:
        yield _reply(message, role, content)
    elif role in _SYSTEM:
        yield utterance("system", content, _message_fault(message))
    elif role in _TOOL:
        yield result_of(message)
    elif role in _USER:
        for is_result, parts in groupby(_parts(content), lambda part: _kind(part) == "tool_result"):
            if is_result:
                yield from map(result_of, parts)
            else:
                yield utterance("user", list(parts), _message_fault(message))
    else:
        raise expected("system, user, assistant or tool", spoken).within(".role")


def _reply(message: dict[str, Any], role: str, content: Any) -> Utterance:
    calls = [*fields.read(message, "tool_calls", calls_of), *fields.read(message, "function_call", calls_of)]
    ids = [*ids_of(message.get("tool_calls")), *ids_of(message.get("function_call"))]
    reasoning = [as_string(message.get("reasoning_content") or message.get("reasoning"))]
    text_parts: list[Any] = []
    for part in [] if role == "function_call" else _parts(message.get("refusal") or content):
        if (kind := _kind(part)) == "tool_use":
            calls.append(_call(part))
            ids += ids_of(part)
        elif kind in _THINKING:
            reasoning.append("" if part.get("redacted") else as_string(part.get(kind)))
        else:
            text_parts.append(part)
    if role == "function_call":
        calls += calls_of(content)
        ids += ids_of(content)
    text = joined(map(_part, text_parts))
    is_demonstration = as_flag(message.get("is_demo")) or message.get("source") == "input"
    is_masked = any(marks.is_masked(part) for part in (message, *text_parts) if isinstance(part, dict))
    fault = _fault(text_parts) or (
        "a reply has an image, which no model here can write" if images_in(text) else None
    )
    return Utterance(
        "assistant",
        text,
        tuple(calls),
        "\n".join(filter(None, reasoning)),
        actor=DEMONSTRATION if is_demonstration or is_masked or marks.verdict(message) is False else None,
        ids=tuple(ids),
        fault=fault or _message_fault(message),
    )


def _message_fault(message: dict[str, Any]) -> str | None:
    unread = [key for key in ("parts", "text", "message", "tool_messages") if message.get(key)]
    if unread and not (message.get("content") or message.get("value")):
        return f"a message has its words in {unread[0]}, which is not read; put them in content"
    return marks.fault_in(message)


def _fault(parts: Sequence[Any]) -> str | None:
    for part in parts:
        if _kind(part) in _IMAGES and not _image(part):
            return "an image is given by its address, which is never opened; put it in the log as a data: URL"
        if not isinstance(part, str) and _text(part) is None and _kind(part) not in _IMAGES:
            return (
                f"a message has a part that is neither text nor an image, {as_string(part):.60}; convert it"
            )
    return None


def _call(value: Any) -> ToolCall:
    call = as_object(fields.unpacked(value))
    function = fields.unpacked(call.get("function"))
    if isinstance(function, dict):
        call = function
    name = call.get("name") or call.get("function") or call.get("function_name")
    if not isinstance(name, str):
        raise expected("a tool call with a name", value)
    arguments = fields.get(call, fields.first(call, ("arguments", "input", "kwargs", "args", "parameters")))
    return ToolCall(name, {} if arguments in (None, "") else fields.unpacked(arguments))


def _parts(content: Any) -> list[Any]:
    if isinstance(content, list | dict):
        return content if isinstance(content, list) else [content]
    return ["" if isinstance(content, float) and marks.is_empty(content) else as_string(content)]


def _kind(part: Any) -> Any:
    return part.get("type") if isinstance(part, dict) else None


def _text(part: Any) -> str | None:
    text = part.get("refusal" if _kind(part) == "refusal" else "text") if isinstance(part, dict) else None
    return text if isinstance(text, str) else None


def _part(part: Any) -> Content:
    """Convert a content part. Any but text or an image is kept as JSON, and no URL is ever fetched."""
    if _kind(part) in _IMAGES and (image := _image(part)):
        return (image,)
    text = _text(part)
    return as_string(part) if text is None else text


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
