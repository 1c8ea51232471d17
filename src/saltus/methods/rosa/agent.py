"""ROSA: test-time training within one conversation, from the user's feedback."""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from pydantic import NonNegativeInt, PositiveFloat

from saltus.declarations import declare
from saltus.engine import Engine
from saltus.engine.adapters import Adapter
from saltus.engine.chat.tool_syntax import Message
from saltus.engine.choices import origins_of
from saltus.errors import SaltusError
from saltus.recipe.schema import Recipe
from saltus.records import DEMONSTRATED, SAMPLED, Call, as_text, joined
from saltus.rollout.chat import CutOff, History, chat
from saltus.rollout.game import Game
from saltus.rollout.policy import Policy, with_chat
from saltus.rollout.replies import Reply

REWRITE = (
    "Request: {request}\nReply: {reply}\nFeedback: {feedback}\n\n"
    "Rewrite the request so that it says clearly what is wanted. Do not answer it."
)


def _check(recipe: Recipe) -> None:
    role = recipe.rollout.roles.get("policy")
    if role and role.adapter:
        raise SaltusError(
            "the agent rosa changes the policy's weights as it plays, and the role policy has other weights; "
            f"leave out its adapter {role.adapter!r} in rollout.roles"
        )


@declare(needs=["local_model", "own_model"], prevents=["on_policy"], check=_check)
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
    """Play as `chat`, with a gradient step on a copy of the weights after each reply that is not the last.

    The step reweights the reply by exp(feedback / `beta`), and `scale` multiplies it. With `rewrite_tokens`,
    the model also rewrites the request after negative feedback. The other settings are those of `chat`.
    """
    rewritten = ""

    async def adapting(messages: Sequence[Message], **options: Any) -> Reply:
        nonlocal rewritten
        step = env.steps[-1] if env.steps else None
        if not step or step.actor or any(DEMONSTRATED in call.origins for call in step.calls):
            return await model.chat(messages, **options)
        if not step.calls:
            raise SaltusError("the agent rosa changes its weights as it plays, and here they are frozen")
        # A user who goes on without a reward was not satisfied.
        feedback = step.signals.get("feedback", step.reward or -1.0)
        last = step.calls[-1]
        call = replace(last, origins=origins_of(last.reply, last.choices, SAMPLED))
        if math.isfinite(feedback) and call.scored:
            await model.adapt(partial(_gradient_step, call, feedback, beta, scale))
        if rewrite_tokens and feedback < 0:
            request, complaint = rewritten or as_text(env.steps[0].observation), env.observation.content
            prompt = REWRITE.format(request=request, reply=step.action, feedback=as_text(complaint))
            reply = await model.chat(
                [{"role": "user", "content": prompt}], max_tokens=rewrite_tokens, role="rewriter"
            )
            rewritten = reply.text.strip() or rewritten
        latest = {**messages[-1], "content": joined([messages[-1]["content"], rewritten], "\n\n")}
        return await model.chat([*messages[:-1], latest], **options)

    await chat(env, with_chat(model, adapting), history, use_choices, reasoning_tokens, cut_off, system)


def _gradient_step(call: Call, feedback: float, beta: float, scale: float, engine: Engine) -> Adapter:
    """Return the nearest weights under which, to first order, the reply has its target probability."""
    logprob, weights = engine.score([call]).logprobs.sum(), engine.parameters
    gradients = torch.autograd.grad(logprob, list(weights.values()), materialize_grads=True)
    squared_norm = sum(float(gradient.square().sum()) for gradient in gradients)
    size = scale * relative_change(logprob.item(), feedback, beta) / (squared_norm + 1e-8)
    pairs = zip(weights.items(), gradients, strict=True)
    return Adapter("conversation", {name: weight.detach() + size * grad for (name, weight), grad in pairs})


def relative_change(logprob: float, feedback: float, beta: float) -> float:
    """Return p*/p - 1, where p* is the reply's probability once it is reweighted by exp(feedback / beta)."""
    p, tilt = math.exp(min(logprob, 0.0)), math.exp(max(-30.0, min(30.0, feedback / beta)))
    return tilt / (1 - p + p * tilt) - 1
