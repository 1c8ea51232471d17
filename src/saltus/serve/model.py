"""An engine that answers chat requests. Those that come together share its batch and its cache."""

import asyncio
import re
import secrets
from collections.abc import Callable
from dataclasses import dataclass

from saltus.engine import Engine
from saltus.engine.adapters import Adapter
from saltus.engine.generation import Request
from saltus.engine.template import CLOSE, OPEN, Template
from saltus.engine.tool_syntax import Message
from saltus.errors import SaltusError
from saltus.records import Ids
from saltus.serve.answers import Answer, settled, whole
from saltus.serve.protocol import Chat, Refusal
from saltus.toolcalls import ToolCall, write_calls

REPLY_TOKENS = 1024
"""For a request that sets no limit. Room in the cache is reserved for all that a reply may write."""
COLDEST = 1e-4
"""A lower temperature could overflow, and is taken as 0."""


@dataclass
class Served:
    engine: Engine
    name: str

    async def find(self, chat: Chat) -> tuple[Adapter | None, list[Message]]:
        """The weights that a request's `model` stands for, and the messages that they are given."""
        if chat.model != self.name:
            message = f"there is no model {chat.model!r} here, only {self.name!r}"
            raise Refusal(message, "model", 404, "model_not_found")
        return None, chat.history

    async def answer(self, chat: Chat, show: Callable[[Answer], None], retry: bool) -> Answer:
        engine, (adapter, messages) = self.engine, await self.find(chat)
        template = engine.template
        try:
            text = template.render(messages, chat.schemas)
            opened = text.rstrip().endswith(OPEN)
            start = (CLOSE + "\n\n") * opened + _start_of_call(template, chat) if chat.demands_call else ""
        except SaltusError as error:
            raise Refusal(str(error), "messages") from None
        prompt = template.encode(text + start, opening=True)
        room = engine.context_length - len(prompt)
        if room < (least := chat.reply_tokens or 1):
            raise Refusal(
                f"this model's maximum context length is {engine.context_length} tokens, and the request "
                f"needs {len(prompt)} for its messages and {least} for the reply",
                "messages",
                code="context_length_exceeded",
            )

        loop = asyncio.get_running_loop()

        def watch(reply: Ids) -> None:
            if chat.stream:
                loop.call_soon_threadsafe(lambda: show(settled(chat, start + template.decode(reply), opened)))

        seed = secrets.randbits(64) if chat.seed is None else chat.seed
        heat = 1.0 if chat.temperature is None else chat.temperature * (chat.temperature >= COLDEST)
        most, stop = chat.reply_tokens or min(room, REPLY_TOKENS), tuple(chat.stop or ())
        with engine.stream() as stream:
            request = Request(prompt, seed, most, heat, stop=stop, stream=stream, adapter=adapter)
            call = await engine.sample(request, watch)
        return whole(chat, start + call.text, opened, call.cut_off, call)


def _start_of_call(template: Template, chat: Chat) -> str:
    """A call in the model's own syntax, for it to finish: up to the tool's name, or past a chosen one."""
    blank = "saltus_blank"
    ids = template.encode_reply(write_calls([ToolCall(blank, {})]), tools=True)
    before, _, after = template.decode(ids).partition(blank)
    return before + (chat.chosen_tool + re.split(r"[\w\s<]", after)[0] if chat.chosen_tool else "")
