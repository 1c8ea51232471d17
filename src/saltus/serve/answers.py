"""Turning generated text into the API's response, whole or streamed."""

import json
import re
import secrets
import time
from dataclasses import dataclass
from typing import Any

from saltus.engine.chat.template import CLOSE, OPEN, split_reasoning
from saltus.engine.chat.tool_syntax import OPENING, as_message, split_calls
from saltus.records import Call
from saltus.serve.protocol import Chat
from saltus.toolcalls import ToolCall

_MAY_OPEN_CALL = re.compile(r'[<\[{][\w\s|=>{"]*\Z')


@dataclass(frozen=True, slots=True)
class Answer:
    """A reply, split into its content, reasoning and tool calls."""

    content: str = ""
    reasoning: str = ""
    calls: tuple[ToolCall, ...] = ()
    cut_off: bool = False
    source: Call | None = None
    """The model call, for counting tokens. A policy at another endpoint has none."""


def parse_reply(chat: Chat, text: str, in_reasoning: bool, cut_off: bool, source: Call | None) -> Answer:
    """Parse a finished reply. `in_reasoning` says that the prompt opened a reasoning block."""
    reasoning, rest = _split(chat, text, in_reasoning)
    content, calls = split_calls(rest, chat.schemas) if chat.schemas else (rest, ())
    kept = calls[:1] if chat.parallel_tool_calls is False else calls
    return Answer(content, reasoning, kept, cut_off, source)


def parse_partial_reply(chat: Chat, text: str, in_reasoning: bool) -> Answer:
    """Parse as much of an unfinished reply as no later token can change."""
    text = text.rstrip("\ufffd")  # Part of a character.
    markers = (*(chat.stop or ()), OPEN, CLOSE)
    prefixes = (marker[:size] for marker in markers for size in range(1, min(len(marker), len(text) + 1)))
    text = text.removesuffix(max(filter(text.endswith, prefixes), key=len, default=""))
    reasoning, rest = _split(chat, text, in_reasoning)
    if chat.schemas and (call := OPENING.search(rest) or _MAY_OPEN_CALL.search(rest)):
        rest = rest[: call.start()].rstrip()
    return Answer(rest, reasoning)


def _split(chat: Chat, text: str, in_reasoning: bool) -> tuple[str, str]:
    """The reasoning and the rest of a reply, cut at its first stop string."""
    text = text[: min((text.index(stop) for stop in chat.stop or () if stop in text), default=None)]
    return (
        split_reasoning(text, in_reasoning)
        if in_reasoning or text.lstrip().startswith(OPEN)
        else ("", text.strip())
    )


class Completion:
    """The response to one request."""

    def __init__(self, chat: Chat) -> None:
        self._chat, self._sent = chat, Answer()
        self._header = {
            "id": f"chatcmpl-{secrets.token_hex(12)}",
            "created": int(time.time()),
            "model": chat.model,
        }

    def body(self, answer: Answer) -> dict[str, Any]:
        message = {"role": "assistant", "content": None if answer.calls else ""} | self._delta(answer)
        choice = {"index": 0, "message": message, "finish_reason": _finish_reason(answer)}
        return self._header | {"object": "chat.completion", "choices": [choice], "usage": _usage(answer)}

    def first_chunks(self) -> list[dict[str, Any]]:
        return [self._chunk({"role": "assistant", "content": ""})]

    def next_chunks(self, answer: Answer) -> list[dict[str, Any]]:
        delta = self._delta(answer)
        for index, call in enumerate(delta.get("tool_calls", ())):
            call["index"] = index
        return [self._chunk(delta)] if delta else []

    def last_chunks(self, answer: Answer) -> list[dict[str, Any]]:
        chunks = [*self.next_chunks(answer), self._chunk({}, _finish_reason(answer))]
        if self._chat.stream_options and self._chat.stream_options.include_usage:
            chunks.append(self._chunk({}) | {"choices": [], "usage": _usage(answer)})
        return chunks

    def _chunk(self, delta: dict[str, Any], finish_reason: str | None = None) -> dict[str, Any]:
        choice = {"index": 0, "delta": delta, "finish_reason": finish_reason}
        return self._header | {"object": "chat.completion.chunk", "choices": [choice]}

    def _delta(self, answer: Answer) -> dict[str, Any]:
        """The fields of an answer that have not been sent yet."""
        sent, self._sent = self._sent, answer
        calls = [ToolCall(name, _as_json(value)) for name, value in answer.calls]
        fields = {
            "reasoning_content": answer.reasoning[len(sent.reasoning) :],
            "content": answer.content[len(sent.content) :],
            "tool_calls": as_message("", calls, len(self._chat.messages)).get("tool_calls"),
        }
        return {name: value for name, value in fields.items() if value}


def _finish_reason(answer: Answer) -> str:
    return "length" if answer.cut_off else "tool_calls" if answer.calls else "stop"


def _usage(answer: Answer) -> dict[str, int]:
    prompt, reply = (len(answer.source.prompt), len(answer.source.reply)) if answer.source else (0, 0)
    return {"prompt_tokens": prompt, "completion_tokens": reply, "total_tokens": prompt + reply}


def _as_json(arguments: object) -> str:
    """Write arguments with the characters that the model wrote. Only a lone surrogate is escaped."""
    return json.dumps(arguments, ensure_ascii=False).encode(errors="backslashreplace").decode()
