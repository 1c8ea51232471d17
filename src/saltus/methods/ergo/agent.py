"""ERGO: when the model's entropy jumps, restart from one prompt that sums up what the user has said."""

import math
from statistics import fmean

from pydantic import NonNegativeFloat, NonNegativeInt, PositiveInt

from saltus.declarations import declare
from saltus.engine.uncertainty import ENTROPY
from saltus.records import images_in, joined
from saltus.rollout.chat import CutOff, chat
from saltus.rollout.game import Game
from saltus.rollout.hooks import Turn, hooked
from saltus.rollout.policy import Policy
from saltus.rollout.replies import Reply

REWRITE = "Rewrite the messages above as one request that keeps every fact in them. Do not answer it."


@declare(needs=["sampler_entropy", "own_model"])
async def ergo(
    env: Game,
    model: Policy,
    threshold: NonNegativeFloat = 0.5,
    rewrite_tokens: PositiveInt = 256,
    use_choices: bool = True,
    reasoning_tokens: NonNegativeInt = 0,
    cut_off: CutOff = "end",
    system: str | None = None,
) -> None:
    """Play as `chat`, but reset the history when a reply's mean entropy has risen by `threshold` nats.

    The new history is the model's rewrite of the conversation, in up to `rewrite_tokens`. The other settings
    are those of `chat`.
    """
    previous = math.inf

    async def hook(turn: Turn) -> Reply:
        nonlocal previous
        reply = await turn.ask(measure=True)
        entropies = turn.measures[ENTROPY]
        spike = bool(entropies) and fmean(entropies) - previous >= threshold
        reset = spike and await _consolidate(turn, rewrite_tokens)
        if reset:
            reply = await turn.ask(measure=True)
            entropies = turn.measures[ENTROPY]
        previous = fmean(entropies) if entropies else previous
        env.signals |= {"spike": float(spike), "reset": float(reset)}
        return reply

    await chat(env, hooked(env, model, hook), "full", use_choices, reasoning_tokens, cut_off, system)


async def _consolidate(turn: Turn, max_tokens: int) -> bool:
    """Replace the context with the model's rewrite of it, and say whether the model wrote one."""
    # The model's own replies are left out, since they may be what misled it.
    inputs = joined(message["content"] for message in turn.messages if message["role"] in ("user", "tool"))
    prompt = [{"role": "user", "content": joined([inputs, REWRITE], "\n\n")}]
    request = (await turn.model.chat(prompt, max_tokens=max_tokens, role="rewriter")).content
    if request:
        system = [message for message in turn.messages if message["role"] == "system"]
        turn.rewrite([*system, {"role": "user", "content": joined([request, tuple(images_in(inputs))])}])
    return bool(request)
