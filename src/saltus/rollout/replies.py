"""A model's reply, taken apart."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from saltus.engine.template import CLOSE, split_reasoning
from saltus.engine.tool_syntax import Message, Tools, as_message, split_calls
from saltus.records import Content, images_in, joined
from saltus.toolcalls import ToolCall, read_results, write_calls

_ACTION = re.compile(r"<action>(.*?)</action>", re.DOTALL)


@dataclass(frozen=True, slots=True)
class Reply:
    text: str
    """All of it, reasoning included."""
    reasoning: str
    action: str
    """For the environment. Tool calls are in one form, whatever the model's own."""
    cut_off: bool
    content: str
    """What it says besides reasoning and tool calls."""
    tool_calls: tuple[ToolCall, ...]
    message: Message
    """For the history."""


def parse(text: str, opened: bool = False) -> tuple[str, str]:
    """Reasoning and action: the action is in the last `<action>` tags, or else follows the reasoning."""
    reasoning, rest = split_reasoning(text, opened)
    if tagged := list(_ACTION.finditer(rest)):
        return f"{reasoning}\n{rest[: tagged[-1].start()]}".strip(), tagged[-1][1].strip()
    return reasoning, rest


def read_reply(
    text: str, tools: Tools | None, turn: int, cut_off: bool, opened: bool = False, chosen: str | None = None
) -> Reply:
    """`turn` keeps the ids of tool calls apart. `chosen` is the choice that the reply stands for."""
    (reasoning, action), rest = parse(text, opened), split_reasoning(text, opened)[1]
    content, calls = split_calls(rest, tools) if tools else (rest, ())
    shown = text
    if calls:
        thought = text[: text.index(CLOSE) + len(CLOSE)] if CLOSE in text else ""
        action, shown = write_calls(calls), thought + content
    action = action if chosen is None else chosen
    return Reply(text, reasoning, action, cut_off, content, calls, as_message(shown, calls, turn))


def answering(history: Sequence[Message], observation: Content) -> list[Message]:
    """An observation as messages: the result of each call in the last message, and the rest as the user's."""
    calls = history[-1].get("tool_calls", ()) if history else ()
    if not calls:
        return [{"role": "user", "content": observation}]
    # Templates and endpoints take no image in a tool's result, so images follow as the user's.
    text = "".join(part for part in observation if isinstance(part, str))
    results, rest = read_results(text)
    if len(results) != len(calls):  # Every call must have an answer.
        results, rest = [text, *[""] * (len(calls) - 1)], ""
    answers: list[Message] = [
        {"role": "tool", "tool_call_id": call["id"], "name": call["function"]["name"], "content": result}
        for call, result in zip(calls, results, strict=True)
    ]
    said = joined([rest.strip(), tuple(images_in(observation))])
    return [*answers, {"role": "user", "content": said}] if said else answers
