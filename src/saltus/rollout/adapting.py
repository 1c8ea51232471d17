"""Agents that learn within one conversation, from the user's feedback. Nothing outlives it."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal, cast

from pydantic import NonNegativeInt, PositiveFloat

from saltus.engine.tool_syntax import Message
from saltus.records import DEMONSTRATED, as_text, joined
from saltus.rollout.chat import chat
from saltus.rollout.game import Game
from saltus.rollout.policy import Policy
from saltus.rollout.replies import Reply

REWRITE = (
    "Request: {request}\nReply: {reply}\nFeedback: {feedback}\n\n"
    "Rewrite the request so that it says clearly what is wanted. Do not answer it."
)


async def rosa(
    env: Game,
    model: Policy,
    beta: PositiveFloat = 1.0,
    scale: PositiveFloat = 1.0,
    rewrite_tokens: NonNegativeInt = 0,
    history: Literal["full"] | NonNegativeInt = "full",
    use_choices: bool = True,
    reasoning_tokens: NonNegativeInt = 0,
    cut_off: Literal["end", "send"] = "end",
    system: str | None = None,
) -> None:
    """The `chat` agent, with a step on its own copy of the weights after each reply that is not the last.

    With `rewrite_tokens`, the model also rewrites the request in the light of the feedback.
    """
    learner = _Learner(env, model, beta, scale, rewrite_tokens)
    await chat(env, cast(Policy, learner), history, use_choices, reasoning_tokens, cut_off, system)


rosa.changes_weights = True  # type: ignore[attr-defined]


def relative_change(logprob: float, feedback: float, beta: float) -> float:
    """`p*/p - 1`, where `p*` is the reply's probability once it is reweighted by `exp(feedback / beta)`."""
    p, tilt = math.exp(min(logprob, 0.0)), math.exp(max(-30.0, min(30.0, feedback / beta)))
    return tilt / (1 - p + p * tilt) - 1


@dataclass
class _Learner:
    env: Game
    model: Policy
    beta: float
    scale: float
    rewrite_tokens: int
    request: str = ""

    async def chat(self, messages: Sequence[Message], **options: Any) -> Reply:
        seen, step = self.env.observation, self.env.steps[-1] if self.env.steps else None
        if not step or step.actor or any(DEMONSTRATED in call.origins for call in step.calls):
            return await self.model.chat(messages, **options)
        # A user who goes on without a reward was not satisfied.
        feedback = step.signals.get("feedback", step.reward or -1.0)
        if math.isfinite(feedback):
            await self.model.shift(lambda logprob: self.scale * relative_change(logprob, feedback, self.beta))
        if self.rewrite_tokens and feedback < 0:
            request = self.request or as_text(self.env.steps[0].observation)
            asked = REWRITE.format(request=request, reply=step.action, feedback=as_text(seen.content))
            rewritten = await self.model.chat(
                [{"role": "user", "content": asked}], max_tokens=self.rewrite_tokens, role="rewriter"
            )
            self.request = rewritten.text.strip() or self.request
        *earlier, last = messages
        told = {**last, "content": joined([last["content"], self.request], "\n\n")}
        return await self.model.chat([*earlier, told], **options)
