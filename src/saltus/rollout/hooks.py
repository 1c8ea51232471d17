"""The hook: a function that stands between an agent and its model, and settles each turn's reply."""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import replace
from typing import Any, NoReturn

from saltus.engine.tool_syntax import Message
from saltus.errors import SaltusError
from saltus.records import Call
from saltus.rollout.game import Game
from saltus.rollout.policy import Policy, with_chat
from saltus.rollout.replies import Reply

DISCARDED = "discarded"
"""The role of a draft that was not played, and the step's signal that counts them."""
STOPPED = "stopped"
"""In the metadata of an episode that a hook stopped."""


class Turn:
    """What the agent has asked for. `model` is for calls on the side, which are no drafts."""

    def __init__(self, env: Game, model: Policy, messages: list[Message], options: dict[str, Any]) -> None:
        self.env, self.model, self.messages, self._options = env, model, messages, options
        self._drafts: list[tuple[Reply | None, slice]] = []

    async def ask(self, **options: Any) -> Reply:
        """A new draft. `options` go to `Policy.chat`, over the agent's own."""
        first, reply = len(self.env.calls), None
        try:
            reply = await self.model.chat(self.messages, **self._options | options)
            return reply
        finally:  # A limit may end the episode between a draft's reasoning and its action.
            self._drafts.append((reply, slice(first, len(self.env.calls))))

    @property
    def calls(self) -> list[Call]:
        """Those of the latest draft: its reasoning, if any, and its action."""
        return self.env.calls[self._drafts[-1][1]] if self._drafts else []

    def rewrite(self, messages: Sequence[Message]) -> None:
        """Show these in place of the context. Later turns carry on from them."""
        self.messages = list(messages)

    def stop(self) -> NoReturn:
        """End the episode with no further move, as a turn limit would."""
        self.env.details[STOPPED], self.env.success = True, False
        self.env.abort("turn_limit")

    def _keep_only(self, played: Reply | None) -> None:
        """The other drafts lose their loss. They stay on record, since a fork must replay them."""
        calls, signals = self.env.calls, self.env.signals
        unplayed = [own for reply, own in self._drafts if reply is None or reply is not played]
        for own in unplayed:
            calls[own] = map(_discarded, calls[own])
        signals[DISCARDED] = signals.get(DISCARDED, 0) + len(unplayed)


def _discarded(call: Call) -> Call:
    return replace(call.without_loss(), role=DISCARDED)


Hook = Callable[[Turn], Awaitable[Reply]]
"""Returns the reply to play."""


def hooked(env: Game, model: Policy, hook: Hook) -> Policy:
    """The model, with `hook` in charge of every call in the role `policy`, but for the other side's."""
    replaced, replacement = list[Message](), list[Message]()
    one_at_a_time = asyncio.Lock()  # A draft is known by its place among the step's calls.

    async def chat(messages: Sequence[Message], **options: Any) -> Reply:
        async with one_at_a_time:
            if env.observation.actor or options.get("role", "policy") != "policy":
                return await model.chat(messages, **options)
            return await settle(list(messages), options)

    async def settle(asked: list[Message], options: dict[str, Any]) -> Reply:
        nonlocal replaced, replacement
        shown = replacement + asked[len(replaced) :] if asked[: len(replaced)] == replaced else asked
        turn, reply = Turn(env, model, list(shown), options), None
        try:
            reply = await hook(turn)
        finally:
            turn._keep_only(reply)
        if not isinstance(reply, Reply):
            raise SaltusError(
                f"a hook returns the reply to play, as from `await turn.ask()`, not {reply!r:.60}"
            )
        if turn.messages != shown:
            replaced, replacement = asked, turn.messages
        return reply

    return with_chat(model, chat)
