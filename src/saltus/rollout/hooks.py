"""Hooks: functions between an agent and its model that accept, resample or rewrite each turn."""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import replace
from typing import Any, NoReturn

from saltus.engine.chat.tool_syntax import Message
from saltus.engine.uncertainty import MEASURES, TOP_SURPRISE
from saltus.errors import SaltusError
from saltus.records import Call
from saltus.rollout.game import Game
from saltus.rollout.policy import Policy, with_chat
from saltus.rollout.replies import Reply

DISCARDED = "discarded"
"""The role of a draft that was not played, and the step's signal that counts them."""
STOPPED = "stopped"
"""This key is in the metadata of an episode that a hook stopped."""


class Turn:
    """One request of the agent's, as a hook sees it. Calls made through `model` are not drafts."""

    def __init__(self, env: Game, model: Policy, messages: list[Message], options: dict[str, Any]) -> None:
        self.env, self.model, self.messages, self._options = env, model, messages, options
        self._drafts: list[tuple[Reply | None, slice]] = []

    async def ask(self, **options: Any) -> Reply:
        """Sample a new draft. `options` go to `Policy.chat`, and override the agent's."""
        first, reply = len(self.env.calls), None
        try:
            reply = await self.model.chat(self.messages, **self._options | options)
            return reply
        finally:  # A limit may end the episode between a draft's reasoning and its action.
            self._drafts.append((reply, slice(first, len(self.env.calls))))

    @property
    def calls(self) -> list[Call]:
        """The latest draft's calls: its reasoning, if any, and its action."""
        return self.env.calls[self._drafts[-1][1]] if self._drafts else []

    @property
    def measures(self) -> dict[str, list[float]]:
        """The latest draft's entropies and confidences, if it was measured, without its forced tokens."""
        # A branch changes `origins`, and must still reach its parent's decisions, so the signal is read.
        sampled = [
            (call, i)
            for call in self.calls
            for i, free in enumerate(call.signals.get(TOP_SURPRISE, ()))
            if free
        ]
        return {name: [call.signals[name][i] for call, i in sampled] for name in MEASURES}

    def rewrite(self, messages: Sequence[Message]) -> None:
        """Replace the context with these messages. Later turns continue from them."""
        self.messages = list(messages)

    def stop(self) -> NoReturn:
        """End the episode with no further action, as a turn limit would."""
        self.env.details[STOPPED], self.env.success = True, False
        self.env.abort("turn_limit")

    def _keep_only(self, played: Reply | None) -> None:
        """Mask the other drafts out of the loss. They stay on record, since a branch must replay them."""
        calls, signals = self.env.calls, self.env.signals
        unplayed = [span for reply, span in self._drafts if reply is None or reply is not played]
        for span in unplayed:
            calls[span] = map(_discarded, calls[span])
        signals[DISCARDED] = signals.get(DISCARDED, 0) + len(unplayed)


def _discarded(call: Call) -> Call:
    return replace(call.without_loss(), role=DISCARDED)


Hook = Callable[[Turn], Awaitable[Reply]]
"""A hook returns the reply to play. Only that draft has a loss, and none if the hook edited it."""


def hooked(env: Game, model: Policy, hook: Hook) -> Policy:
    """Wrap the model, so that `hook` handles every call in the role `policy`, except the opponent's."""
    replaced, replacement = list[Message](), list[Message]()
    one_at_a_time = asyncio.Lock()  # A draft is known by its position among the step's calls.

    async def chat(messages: Sequence[Message], **options: Any) -> Reply:
        async with one_at_a_time:
            if env.observation.actor or options["role"] != "policy":
                return await model.chat(messages, **options)
            return await run_hook(list(messages), options)

    async def run_hook(asked: list[Message], options: dict[str, Any]) -> Reply:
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
