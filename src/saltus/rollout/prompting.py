"""What is slipped between any agent and its model: an instruction, advice for the step, and a hook."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from saltus.engine.tool_syntax import Message
from saltus.records import as_text, joined
from saltus.rollout.arena import Agent
from saltus.rollout.game import Game
from saltus.rollout.hooks import hooked
from saltus.rollout.policy import Policy, with_chat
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
class WithPrompt:
    agent: Agent
    instruction: str = ""

    async def __call__(self, env: Game, model: Policy) -> None:
        given = env.attempt.given
        own, other, advise = given.get(INSTRUCTION, self.instruction), given.get(OPPONENT), given.get(ADVICE)

        async def prompted(messages: Sequence[Message], **options: Any) -> Reply:
            seen, messages = env.observation, list(messages)
            if instruction := other if seen.actor else own:
                if messages[0]["role"] != "system":
                    messages.insert(0, {"role": "system", "content": instruction})
                elif not str(messages[0]["content"]).startswith(instruction):  # A stored episode has it.
                    messages[0] = _opened_with(instruction, messages[0])
            if advise and not seen.actor and (advice := advise(as_text(seen.content))):
                messages[-1] = _opened_with(advice, messages[-1])
            return await model.chat(messages, **options)

        coached = with_chat(model, prompted) if own or other or advise else model
        await self.agent(env, hooked(env, coached, given[HOOK]) if HOOK in given else coached)


def _opened_with(text: str, message: Message) -> Message:
    return {**message, "content": joined([text, message["content"]], "\n\n")}
