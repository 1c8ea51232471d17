"""The model as an agent holds it: messages in, a reply out, and every token recorded."""

from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, cast

import torch

from saltus.engine import Engine
from saltus.engine.adapters import Adapter
from saltus.engine.choices import origins_of
from saltus.engine.generation import Request
from saltus.engine.multi_adapter import MultiAdapterEngine
from saltus.engine.template import CLOSE, OPEN
from saltus.engine.tool_syntax import Message, Tools
from saltus.engine.transcript import Transcript
from saltus.engine.uncertainty import Enough
from saltus.errors import SaltusError
from saltus.records import COPIED, DEMONSTRATED, SAMPLED, Call, Ids
from saltus.rollout.game import Game
from saltus.rollout.recalling import recall, rest_of, spliced
from saltus.rollout.replies import Reply, read_reply
from saltus.rollout.settings import Role, RolloutSettings

Teacher = Callable[[Game, int], Awaitable[str]]
"""Given the game and a seed, says what to reply in the model's place."""
Lesson = Callable[[str], str | None]
"""From a teacher's action to what a role should say; `None` leaves that to the model, with no loss."""

ALL_SIDES = "all_sides"
"""A key of `Attempt.given`: the source will pay the other side too, so its tokens bear a loss."""
_PLAIN = Role()


class Policy:
    """One episode's access to the model."""

    def __init__(
        self, engine: Engine, game: Game, settings: RolloutSettings, stream: int, teacher: Teacher | None
    ) -> None:
        self._engine, self._game, self._settings = engine, game, settings
        self._stream, self._teacher = stream, teacher
        self._seeds = game.attempt.call_seeds()
        self._template, self._transcript = engine.template, Transcript(engine.template)
        self._adapter: Adapter | None = None

    @property
    def is_taught(self) -> bool:
        return self._teacher is not None

    async def chat(
        self,
        messages: Sequence[Message],
        *,
        choices: Sequence[str] | None = None,
        tools: Tools | None = None,
        reasoning_tokens: int = 0,
        max_tokens: int | None = None,
        stop: Sequence[str] = (),
        schema: Mapping[str, Any] | None = None,
        role: str = "policy",
        measure: bool = False,
        enough: Enough | None = None,
        lesson: Lesson | None = None,
    ) -> Reply:
        """Ask for a reply, confined to `choices` if there are any, or else to a JSON `schema`, with no loss.

        With `reasoning_tokens`, the model first writes up to that many tokens in a reasoning block, which
        `enough` may end early. `measure` keeps each token's uncertainty in the call's `signals`.
        A `lesson` is for a warm-up, where the reply is not the next action.
        """
        self._game.note_request(messages)
        template, text = self._template, self._transcript.render(messages, tools)
        prompt, opened = self._transcript.encode(text), text.rstrip().endswith(OPEN)
        texts = template.encode_choices(tuple(choices or ()), bool(tools))
        request = Request(
            prompt,
            next(self._seeds),
            max_tokens or self._settings.reply_tokens,
            self._settings.temperature,
            tuple(texts) or None,
            (stop,) if isinstance(stop, str) else tuple(stop),
            self._stream,
            schema,
            self._adapter_of(role),
            measure=measure or bool(enough) or self._game.attempt.measure,
        )
        thought = ""
        # A choice or a teacher's action is no reasoning, so a block that the prompt opened is closed first.
        if reasoning_tokens or (opened and (texts or schema or self._teacher)):
            ids, thought = await self._reason(request, opened, reasoning_tokens, role, enough)
            request = replace(request, prompt=prompt + ids)
        self._check_room(len(request.prompt) + request.longest_reply)
        if self._teacher:
            call = await self._demonstrate(request, self._teacher, bool(tools), lesson)
        else:
            call = await self._sample(request)
        self._record(call, role)
        ending = template.decode(call.reply[-1:]) if call.reply[-1] in template.end_tokens else ""
        self._transcript.remember(text + thought + call.text + ending, call.prompt + call.reply)
        chosen = texts.get(call.reply)
        reply = read_reply(thought + call.text, tools, len(messages), call.cut_off, opened, chosen)
        self._game.unplayed = reply.action
        return reply

    async def shift(self, change: Callable[[float], float]) -> None:
        """Give this episode weights of its own, moved as little as will change its last reply's probability.

        `change` is given that reply's log-probability, and says by how much it should move, to first order.
        """
        engine, last = self._engine, self._game.all_steps()[-1].calls[-1]
        if name := self._settings.roles.get(last.role, _PLAIN).adapter:
            raise SaltusError(
                f"the agent changes the policy's weights as it plays, and the role {last.role} has others; "
                f"leave out its adapter {name!r} in rollout.roles"
            )
        call = replace(last, origins=origins_of(last.reply, last.choices, SAMPLED))

        def shifted() -> Adapter:
            logprob, weights = engine.score([call]).logprobs.sum(), engine.parameters
            slopes = torch.autograd.grad(logprob, list(weights.values()), materialize_grads=True)
            size = change(logprob.item()) / (sum(float(own.square().sum()) for own in slopes) + 1e-8)
            moved = zip(weights.items(), slopes, strict=True)
            return Adapter("conversation", {key: own.detach() + size * slope for (key, own), slope in moved})

        if call.scored:
            self._adapter = await engine.compute(shifted, self._stream, self._adapter)

    async def _reason(
        self, answer: Request, opened: bool, budget: int, role: str, enough: Enough | None
    ) -> tuple[Ids, str]:
        """The ids and text of a closed reasoning block. Tags that we add are prompt, and bear no loss."""
        template, text = self._template, "" if opened else OPEN
        ids, closing = template.encode(text), template.encode(CLOSE + "\n\n")
        self._check_room(len(answer.prompt) + len(ids) + budget + len(closing) + answer.longest_reply)
        replayed = self._game.recorded
        taught = self._teacher or (replayed and any(DEMONSTRATED in call.origins for call in replayed.calls))
        if budget and not taught:
            free = replace(answer, choices=None, schema=None, stop=(CLOSE,), enough=enough)
            call = await self._sample(
                replace(free, prompt=answer.prompt + ids, seed=next(self._seeds), max_tokens=budget)
            )
            self._record(call, role)
            ids += template.without_end(call.reply)
            text += call.text
        rest = "\n\n" if CLOSE in text else CLOSE + "\n\n"
        return ids + template.encode(rest), text + rest

    async def _sample(self, request: Request) -> Call:
        call, kept = recall(self._game, request) or (None, 0)
        if call and kept == len(call.reply):
            return replace(call, origins=COPIED * kept)
        request = replace(request, adapter=request.adapter or self._adapter)
        if not (call and kept):
            return await self._engine.sample(request)
        return spliced(call, kept, await self._engine.sample(rest_of(request, call, kept)), self._template)

    async def _demonstrate(
        self, request: Request, teacher: Teacher, tools: bool, lesson: Lesson | None
    ) -> Call:
        action = await teacher(self._game, request.seed)
        if (text := lesson(action) if lesson else action) is None:
            return (await self._sample(request)).without_loss()
        reply = self._template.encode_reply(text, tools)
        if request.choices and reply not in request.choices:
            self._game.abort("error", f"the warm-up's action {text!r} is not among the choices")
        self._check_room(len(request.prompt) + len(reply))
        origins = origins_of(reply, request.choices, DEMONSTRATED)
        return Call(
            request.prompt,
            reply,
            origins,
            text=self._template.decode(reply[:-1]) if tools else self._template.lead + text,
            temperature=request.temperature,
            choices=request.choices,
            adapter=request.adapter.name if request.adapter else None,
        )

    def _role(self, name: str) -> Role:
        if (roles := self._settings.roles) and name not in roles:
            raise SaltusError(f"the agent has a role {name!r}, and rollout.roles only {', '.join(roles)}")
        return roles.get(name, _PLAIN)

    def _adapter_of(self, role: str) -> Adapter | None:
        if not (name := self._role(role).adapter):
            return None
        if not (isinstance(self._engine, MultiAdapterEngine) and name in self._engine.adapters):
            raise SaltusError(f"the role {role} has the adapter {name!r}, which this engine was not given")
        return self._engine.adapters[name]

    def _check_room(self, tokens: int) -> None:
        if tokens > min(self._engine.context_length, self._settings.context_tokens or tokens):
            self._game.abort(self._game.ending or "context_length")

    def _record(self, call: Call, role: str) -> None:
        unpaid = self._game.observation.actor and ALL_SIDES not in self._game.attempt.given
        if unpaid or not self._role(role).trained:
            call = call.without_loss()
        self._game.calls.append(call if call.role == role else replace(call, role=role))


@dataclass(frozen=True)
class _StandIn:
    model: Policy
    chat: Callable[..., Awaitable[Reply]]

    def __getattr__(self, name: str) -> Any:
        return getattr(self.model, name)


def with_chat(model: Policy, chat: Callable[..., Awaitable[Reply]]) -> Policy:
    """The model, with another `chat` in place of its own."""
    return cast(Policy, _StandIn(model, chat))
