"""What is slipped between any agent and its model: an instruction, advice for the step, and a hook."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, cast

from saltus.engine.tool_syntax import Message
from saltus.records import as_text, joined
from saltus.rollout.game import Game
from saltus.rollout.hooks import hooked
from saltus.rollout.play import Agent
from saltus.rollout.policy import Policy
from saltus.rollout.replies import Reply

# Keys of `Attempt.given`.
INSTRUCTION = "instruction"
"""Opens the system prompt, in place of the recipe's `agent.instruction`."""
OPPONENT = "opponent"
"""Opens the system prompt of the other side, which otherwise has no instruction."""
ADVICE = "advice"
"""A function from the observation to text that goes before it."""
HOOK = "hook"
"""Settles each of the agent's turns."""


@dataclass(frozen=True)
class Coached:
    agent: Agent
    instruction: str = ""

    async def __call__(self, env: Game, model: Policy) -> None:
        given = env.attempt.given
        own, other = given.get(INSTRUCTION, self.instruction), given.get(OPPONENT, "")
        if own or other or ADVICE in given:
            model = cast(Policy, _Prompter(env, model, own, other, given.get(ADVICE)))
        await self.agent(env, hooked(env, model, given[HOOK]) if HOOK in given else model)


@dataclass(frozen=True)
class _Prompter:
    env: Game
    model: Policy
    own: str
    other: str
    advice: Callable[[str], str] | None

    def __getattr__(self, name: str) -> Any:
        return getattr(self.model, name)

    async def chat(self, messages: Sequence[Message], **options: Any) -> Reply:
        seen, messages = self.env.observation, list(messages)
        if instruction := self.other if seen.actor else self.own:
            if messages[0]["role"] == "system":
                if not str(messages[0]["content"]).startswith(instruction):  # A stored episode has it.
                    messages[0] = _opened_with(instruction, messages[0])
            else:
                messages.insert(0, {"role": "system", "content": instruction})
        if self.advice and not seen.actor and (advice := self.advice(as_text(seen.content))):
            messages[-1] = _opened_with(advice, messages[-1])
        return await self.model.chat(messages, **options)


def _opened_with(text: str, message: Message) -> Message:
    return {**message, "content": joined([text, message["content"]], "\n\n")}
