"""From a request to token ids. This can be slow, so it is done on a thread."""

import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from saltus.engine import Engine
from saltus.engine.template import CLOSE, OPEN, Template
from saltus.engine.tool_syntax import Message
from saltus.errors import SaltusError
from saltus.records import Ids
from saltus.serve.protocol import Chat, Refusal
from saltus.serve.tested import Tested
from saltus.toolcalls import ToolCall, write_calls

COUNTED_CHARACTERS = 16384
"""How much of a request is tokenised at a time, while it may yet prove far too long."""


@dataclass(frozen=True)
class Prompt:
    ids: Ids
    opened: bool
    """Whether the chat template opened a reasoning block."""
    start: str
    """The start of the reply, which is written for the model and is in `ids`."""
    reasoning_tokens: int
    """If there are any, `ids` ends inside a reasoning block."""
    choices: Mapping[Ids, str]
    room: int
    """The tokens that the context has left for the reply."""


def refuse_far_too_long(engine: Engine, chat: Chat, tested: Tested) -> None:
    """By a rough count that stops early, so that the context bounds all later work, and not the body."""
    parts = [json.dumps(chat.schemas, ensure_ascii=False)]
    for message in tested.shown(chat.history):
        content = message["content"]
        if message["role"] == "assistant":
            content = content.rpartition(CLOSE)[2]  # A template may drop earlier reasoning.
        calls = (call["function"] for call in message.get("tool_calls", ()))
        parts += [message["role"], content, *(f"{call['name']} {call['arguments']}" for call in calls)]
    _count_roughly(engine, "\n".join(parts))


def _count_roughly(engine: Engine, text: str) -> None:
    count = 0
    for start in range(0, len(text), COUNTED_CHARACTERS):
        piece = text[start : start + COUNTED_CHARACTERS]
        count += len(engine.template.tokenizer.encode(piece, add_special_tokens=False, verbose=False))
        if count > 2 * engine.context_length and len(text) > COUNTED_CHARACTERS:
            raise _too_long(engine, "far more for its messages")


def make_prompt(engine: Engine, chat: Chat, messages: Sequence[Message], tested: Tested) -> Prompt:
    template = engine.template
    try:
        choices = _choices(template, chat, tested)
        text = template.render(tested.shown(messages), chat.schemas)
        opened, start = text.rstrip().endswith(OPEN), ""
        reasoning_tokens = 0 if chat.demands_call else tested.reasoning_tokens
        if reasoning_tokens:
            start = "" if opened else OPEN
        elif opened and (chat.demands_call or choices or tested.closes_reasoning):
            start = CLOSE + "\n\n"
        if chat.demands_call:
            start += _start_of_call(template, chat)
    except SaltusError as error:
        raise Refusal(str(error), "messages") from None
    _count_roughly(engine, text)  # Again, with any earlier reasoning that the template has kept.
    ids = template.encode(text, opening=True) + template.encode(start)
    least = max(map(len, choices)) if choices else chat.reply_tokens or 1
    reasoning = reasoning_tokens and reasoning_tokens + len(template.encode(CLOSE + "\n\n"))
    if (room := engine.context_length - len(ids) - reasoning) < least:
        raise _too_long(engine, f"{len(ids)} for its messages and {reasoning + least} for the reply")
    return Prompt(ids, opened, start, reasoning_tokens, choices, room)


def _choices(template: Template, chat: Chat, tested: Tested) -> Mapping[Ids, str]:
    if chat.choices is not None:
        choices = template.encode_choices(tuple(chat.choices), bool(chat.schemas))
    elif tested.needs_choices:
        raise Refusal(
            f'{tested.needs_choices}; give the legal replies as "choices" in the body, or [] for free text',
            "choices",
        )
    else:
        choices = {ids: template.decode(ids[:-1]).removeprefix(template.lead) for ids in tested.choices or ()}
    if choices and chat.demands_call:
        raise Refusal('tool_choice cannot demand a call of a reply that has choices; give "choices": []')
    return choices


def _too_long(engine: Engine, needs: str) -> Refusal:
    limit = f"this model's maximum context length is {engine.context_length} tokens"
    return Refusal(f"{limit}, and the request needs {needs}", "messages", code="context_length_exceeded")


def _start_of_call(template: Template, chat: Chat) -> str:
    """A call in the model's own syntax, for it to finish: up to the tool's name, or past a chosen one."""
    blank = "saltus_blank"
    ids = template.encode_reply(write_calls([ToolCall(blank, {})]), tools=True)
    before, _, after = template.decode(ids).partition(blank)
    return before + (chat.chosen_tool + re.split(r"[\w\s<]", after)[0] if chat.chosen_tool else "")
