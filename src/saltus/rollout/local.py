"""A model on this machine, as a speaker."""

from collections.abc import Coroutine
from dataclasses import replace
from typing import Any, TypeVar

from saltus.endpoint import TooLong
from saltus.engine import Engine
from saltus.engine.generation import Request
from saltus.engine.template import CLOSE, OPEN, split_reasoning
from saltus.records import Call
from saltus.rollout.arena import Arena
from saltus.rollout.speakers import Answer, Ask, Speaker

T = TypeVar("T")


class LocalSpeaker:
    def __init__(self, engine: Engine) -> None:
        self.engine = engine

    def run(self, work: Coroutine[Any, Any, T]) -> T:
        return self.engine.run(work)

    async def answer(self, ask: Ask) -> Answer:
        template = self.engine.template
        text = template.render(ask.messages, ask.tools)
        prompt, opened = template.encode(text, opening=True), text.rstrip().endswith(OPEN)
        choices = template.encode_choices(tuple(ask.choices or ()), bool(ask.tools))
        request = Request(prompt, ask.seed, ask.max_tokens, ask.temperature)
        reasoning, written = "", 0
        room = min(self.engine.context_length, ask.context_tokens or self.engine.context_length)
        if ask.reasoning_tokens or (opened and (choices or ask.schema)):
            ids = prompt + template.encode("" if opened else OPEN)
            if ask.reasoning_tokens:
                budget = ask.reasoning_tokens
                call = await self._sample(
                    replace(request, prompt=ids, max_tokens=budget, stop=(CLOSE,)), room
                )
                ids += template.without_end(call.reply)
                reasoning, written = call.text, len(call.reply)
            closed = ids + template.encode("\n\n" if CLOSE in reasoning else CLOSE + "\n\n")
            request, opened = replace(request, prompt=closed), False
        call = await self._sample(
            replace(request, choices=tuple(choices) or None, stop=tuple(ask.stop), schema=ask.schema), room
        )
        own, said = split_reasoning(choices.get(call.reply, call.text), opened)
        thought = reasoning.partition(CLOSE)[0].strip() or own
        return Answer(said, thought, call.cut_off, len(prompt), written + len(call.reply))

    async def _sample(self, request: Request, room: int) -> Call:
        if len(request.prompt) + request.longest_reply > room:
            raise TooLong(f"a prompt of {len(request.prompt)} tokens and its reply do not fit in {room}")
        with self.engine.stream() as stream:
            return await self.engine.sample(replace(request, stream=stream))


def speaker_of(arena: Arena) -> Speaker:
    """The arena's model, as one that only chats."""
    return arena.model if isinstance(arena.model, Speaker) else LocalSpeaker(arena.model)
