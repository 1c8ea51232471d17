"""Agents that learn within one conversation, from the user's feedback. Nothing outlives it."""

import math
from collections.abc import Sequence
from typing import Any

from pydantic import NonNegativeInt, PositiveFloat

from saltus.declarations import declare
from saltus.engine.tool_syntax import Message
from saltus.records import DEMONSTRATED, as_text, joined
from saltus.rollout.chat import CutOff, History, chat
from saltus.rollout.game import Game
from saltus.rollout.policy import Policy, with_chat
from saltus.rollout.replies import Reply

REWRITE = (
    "Request: {request}\nReply: {reply}\nFeedback: {feedback}\n\n"
    "Rewrite the request so that it says clearly what is wanted. Do not answer it."
)


@declare(needs=["local_model"], prevents=["on_policy"])
async def rosa(
    env: Game,
    model: Policy,
    beta: PositiveFloat = 1.0,
    scale: PositiveFloat = 1.0,
    rewrite_tokens: NonNegativeInt = 0,
    history: History = "full",
    use_choices: bool = True,
    reasoning_tokens: NonNegativeInt = 0,
    cut_off: CutOff = "end",
    system: str | None = None,
) -> None:
    """The `chat` agent, with a step on its own copy of the weights after each reply that is not the last.

    With `rewrite_tokens`, the model also rewrites the request in the light of the feedback.
    """
    rewritten = ""

    async def learning(messages: Sequence[Message], **options: Any) -> Reply:
        nonlocal rewritten
        seen, step = env.observation, env.steps[-1] if env.steps else None
        if not step or step.actor or any(DEMONSTRATED in call.origins for call in step.calls):
            return await model.chat(messages, **options)
        # A user who goes on without a reward was not satisfied.
        feedback = step.signals.get("feedback", step.reward or -1.0)
        if math.isfinite(feedback):
            await model.shift(lambda logprob: scale * relative_change(logprob, feedback, beta))
        if rewrite_tokens and feedback < 0:
            request = rewritten or as_text(env.steps[0].observation)
            asked = REWRITE.format(request=request, reply=step.action, feedback=as_text(seen.content))
            reply = await model.chat(
                [{"role": "user", "content": asked}], max_tokens=rewrite_tokens, role="rewriter"
            )
            rewritten = reply.text.strip() or rewritten
        *earlier, last = messages
        told = {**last, "content": joined([last["content"], rewritten], "\n\n")}
        return await model.chat([*earlier, told], **options)

    await chat(env, with_chat(model, learning), history, use_choices, reasoning_tokens, cut_off, system)


def relative_change(logprob: float, feedback: float, beta: float) -> float:
    """`p*/p - 1`, where `p*` is the reply's probability once it is reweighted by `exp(feedback / beta)`."""
    p, tilt = math.exp(min(logprob, 0.0)), math.exp(max(-30.0, min(30.0, feedback / beta)))
    return tilt / (1 - p + p * tilt) - 1
