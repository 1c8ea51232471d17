"""From the text that a model wrote to what the API sends, whole or in chunks."""

import json
import re
import secrets
import time
from dataclasses import dataclass
from typing import Any

from saltus.engine.template import CLOSE, OPEN, split_reasoning
from saltus.engine.tool_syntax import OPENING, as_message, split_calls
from saltus.records import Call
from saltus.serve.protocol import Chat
from saltus.toolcalls import ToolCall

_MAY_OPEN_CALL = re.compile(r'[<\[{][\w\s|=>{"]*\Z')


@dataclass(frozen=True, slots=True)
class Answer:
    content: str = ""
    reasoning: str = ""
    calls: tuple[ToolCall, ...] = ()
    cut_off: bool = False
    source: Call | None = None
    """For counting tokens. A policy at another endpoint leaves none."""


def whole(chat: Chat, text: str, opened: bool, cut_off: bool, source: Call | None) -> Answer:
    """A finished reply. If `opened`, the prompt opened a reasoning block."""
    reasoning, rest = _parts(chat, text, opened)
    content, calls = split_calls(rest, tools) if (tools := chat.schemas) else (rest, ())
    kept = calls[:1] if chat.parallel_tool_calls is False else calls
    return Answer(content, reasoning, kept, cut_off, source)


def settled(chat: Chat, text: str, opened: bool) -> Answer:
    """As much of an unfinished reply as no later token can take back."""
    text = text.rstrip("\ufffd")  # Part of a character.
    marks = (*(chat.stop or ()), OPEN, CLOSE)
    begun = (mark[:size] for mark in marks for size in range(1, min(len(mark), len(text) + 1)))
    text = text.removesuffix(max(filter(text.endswith, begun), key=len, default=""))
    reasoning, rest = _parts(chat, text, opened)
    if chat.schemas and (call := OPENING.search(rest) or _MAY_OPEN_CALL.search(rest)):
        rest = rest[: call.start()].rstrip()
    return Answer(rest, reasoning)


def _parts(chat: Chat, text: str, opened: bool) -> tuple[str, str]:
    text = text[: min((text.index(stop) for stop in chat.stop or () if stop in text), default=None)]
    return split_reasoning(text, opened) if opened or text.lstrip().startswith(OPEN) else ("", text.strip())


class Completion:
    """The response to one request."""

    def __init__(self, chat: Chat) -> None:
        self._chat, self._sent = chat, Answer()
        self._head = {
            "id": f"chatcmpl-{secrets.token_hex(12)}",
            "created": int(time.time()),
            "model": chat.model,
        }

    def body(self, answer: Answer) -> dict[str, Any]:
        message = {"role": "assistant", "content": None if answer.calls else ""} | self._news(answer)
        choice = {"index": 0, "message": message, "finish_reason": _finish_reason(answer)}
        return self._head | {"object": "chat.completion", "choices": [choice], "usage": _usage(answer)}

    def opening(self) -> list[dict[str, Any]]:
        return [self._chunk({"role": "assistant", "content": ""})]

    def more(self, answer: Answer) -> list[dict[str, Any]]:
        delta = self._news(answer)
        for index, call in enumerate(delta.get("tool_calls", ())):
            call["index"] = index
        return [self._chunk(delta)] if delta else []

    def closing(self, answer: Answer) -> list[dict[str, Any]]:
        chunks = [*self.more(answer), self._chunk({}, _finish_reason(answer))]
        if self._chat.stream_options and self._chat.stream_options.include_usage:
            chunks.append(self._chunk({}) | {"choices": [], "usage": _usage(answer)})
        return chunks

    def _chunk(self, delta: dict[str, Any], finish_reason: str | None = None) -> dict[str, Any]:
        choice = {"index": 0, "delta": delta, "finish_reason": finish_reason}
        return self._head | {"object": "chat.completion.chunk", "choices": [choice]}

    def _news(self, answer: Answer) -> dict[str, Any]:
        """What has not been sent yet."""
        sent, self._sent = self._sent, answer
        written = [ToolCall(name, json.dumps(value)) for name, value in answer.calls]
        fields = {
            "reasoning_content": answer.reasoning[len(sent.reasoning) :],
            "content": answer.content[len(sent.content) :],
            "tool_calls": as_message("", written, len(self._chat.messages)).get("tool_calls"),
        }
        return {name: value for name, value in fields.items() if value}


def _finish_reason(answer: Answer) -> str:
    return "length" if answer.cut_off else "tool_calls" if answer.calls else "stop"


def _usage(answer: Answer) -> dict[str, int]:
    prompt, reply = (len(answer.source.prompt), len(answer.source.reply)) if answer.source else (0, 0)
    return {"prompt_tokens": prompt, "completion_tokens": reply, "total_tokens": prompt + reply}
