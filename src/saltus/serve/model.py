"""An engine that answers chat requests. Those that come together share its batch and its cache."""

import asyncio
import secrets
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import ClassVar

from saltus.engine import Engine
from saltus.engine.adapters import Adapter
from saltus.engine.generation import Request
from saltus.engine.template import CLOSE
from saltus.engine.tool_syntax import Message
from saltus.records import Ids
from saltus.seeds import wide
from saltus.serve.answers import Answer, settled, whole
from saltus.serve.functions import on_thread
from saltus.serve.prompts import make_prompt, refuse_far_too_long
from saltus.serve.protocol import Chat, Refusal
from saltus.serve.sharing import Sharing
from saltus.serve.tested import Tested

REPLY_TOKENS = 1024
"""For a request that sets no limit."""
COLDEST = 1e-4
"""A lower temperature could overflow, and is taken as 0."""


@dataclass
class Served:
    engine: Engine
    name: str
    tested: Tested = field(default_factory=Tested, kw_only=True)
    has_adapters: ClassVar[bool] = False

    async def find(self, chat: Chat) -> tuple[Adapter | None, list[Message]]:
        """The weights that a request's `model` stands for, and the messages that they are given."""
        if chat.model != self.name:
            message = f"there is no model {chat.model!r:.200} here, only {self.name!r}"
            raise Refusal(message, "model", 404, "model_not_found")
        return None, chat.history

    async def answer(self, chat: Chat, show: Callable[[Answer], None], retry: bool) -> Answer:
        engine, template, loop = self.engine, self.engine.template, asyncio.get_running_loop()
        await on_thread(partial(refuse_far_too_long, engine, chat, self.tested))
        adapter, messages = await self.find(chat)
        prompt = await on_thread(partial(make_prompt, engine, chat, messages, self.tested))
        ids, start, opened = prompt.ids, prompt.start, prompt.opened

        def watch(before: str, reply: Ids) -> None:
            if chat.stream:
                loop.call_soon_threadsafe(
                    lambda: show(settled(chat, before + template.decode(reply), opened))
                )

        seed = secrets.randbits(64) if chat.seed is None else chat.seed
        heat = self.tested.temperature if chat.temperature is None else chat.temperature
        request = Request(ids, seed, temperature=heat * (heat >= COLDEST), adapter=adapter)
        if budget := prompt.reasoning_tokens:
            reasoning = replace(request, seed=wide(seed, "reasoning"), max_tokens=budget, stop=(CLOSE,))
            call = await self._sharing.sample(reasoning, partial(watch, start))
            closing = "\n\n" if CLOSE in call.text else CLOSE + "\n\n"
            ids += template.without_end(call.reply) + template.encode(closing)
            start += call.text + closing
        most = chat.reply_tokens or min(prompt.room, max(REPLY_TOKENS, self.tested.reply_tokens))
        request = replace(
            request,
            prompt=ids,
            max_tokens=most,
            choices=tuple(prompt.choices) or None,
            stop=tuple(chat.stop or ()),
        )
        call = await self._sharing.sample(request, partial(watch, start))
        call = replace(call, prompt=prompt.ids, reply=ids[len(prompt.ids) :] + call.reply)  # For `usage`.
        answer = whole(chat, start + call.text, opened, call.cut_off, call)
        if prompt.choices and not answer.calls:  # To the letter, whatever its spaces and the stop strings.
            return replace(answer, content=prompt.choices[call.reply[len(ids) - len(prompt.ids) :]])
        return answer

    @cached_property
    def _sharing(self) -> Sharing:
        return Sharing(self.engine, self.has_adapters)
