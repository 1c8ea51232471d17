"""What a recipe or a source can add to any agent: an instruction, advice for each step, and a hook."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from saltus.engine.chat.tool_syntax import Message
from saltus.records import as_text, joined
from saltus.rollout.arena import Agent
from saltus.rollout.game import Game
from saltus.rollout.hooks import hooked
from saltus.rollout.policy import Policy, with_chat
from saltus.rollout.replies import Reply

# Keys of `Attempt.given`.
INSTRUCTION = "instruction"
"""This text opens the system prompt, in place of the recipe's `agent.instruction`."""
OPPONENT = "opponent"
"""This text opens the opponent's system prompt, which otherwise has no instruction."""
ADVICE = "advice"
"""This function takes the observation, and returns text to put before it."""
HOOK = "hook"
"""This hook handles each of the agent's turns."""


@dataclass(frozen=True)
class WithPrompt:
    """An agent whose prompts get the `instruction`, and whatever its attempt is given."""

    agent: Agent
    instruction: str = ""

    async def __call__(self, env: Game, model: Policy) -> None:
        given = env.attempt.given
        instruction, advise = given.get(INSTRUCTION, self.instruction), given.get(ADVICE)

        async def prompted(messages: Sequence[Message], **options: Any) -> Reply:
            is_opponent, messages = env.observation.actor, list(messages)
            opening = given.get(OPPONENT) if is_opponent else instruction
            if opening and messages[0]["role"] != "system":
                messages.insert(0, {"role": "system", "content": opening})
            elif opening and not str(messages[0]["content"]).startswith(opening):  # A stored episode has it.
                messages[0] = _opened_with(opening, messages[0])
            advice = advise(as_text(env.observation.content)) if advise and not is_opponent else None
            if advice:
                messages[-1] = _opened_with(advice, messages[-1])
            return await model.chat(messages, **options)

        policy = with_chat(model, prompted) if instruction or advise or given.get(OPPONENT) else model
        await self.agent(env, hooked(env, policy, given[HOOK]) if HOOK in given else policy)


def _opened_with(text: str, message: Message) -> Message:
    return {**message, "content": joined([text, message["content"]], "\n\n")}
