"""ERGO: when the model grows suddenly unsure, start afresh from one prompt that sums up what it was told."""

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
from saltus.rollout.uncertainty import measured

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
    """The `chat` agent, whose history is reset when a reply's mean entropy has risen by `threshold` nats."""
    before = math.inf

    async def hook(turn: Turn) -> Reply:
        nonlocal before
        reply = await turn.ask(measure=True)
        entropies = measured(turn.calls)[ENTROPY]
        spike = bool(entropies) and fmean(entropies) - before >= threshold
        if reset := spike and await _consolidate(turn, rewrite_tokens):
            reply = await turn.ask(measure=True)
            entropies = measured(turn.calls)[ENTROPY]
        before = fmean(entropies) if entropies else before
        env.signals |= {"spike": float(spike), "reset": float(reset)}
        return reply

    await chat(env, hooked(env, model, hook), "full", use_choices, reasoning_tokens, cut_off, system)


async def _consolidate(turn: Turn, most: int) -> bool:
    """The model's own replies are left out: they may be what misled it. False if it writes nothing."""
    told = joined(own["content"] for own in turn.messages if own["role"] in ("user", "tool"))
    asked = [{"role": "user", "content": joined([told, REWRITE], "\n\n")}]
    if request := (await turn.model.chat(asked, max_tokens=most, role="rewriter")).content:
        system = [own for own in turn.messages if own["role"] == "system"]
        turn.rewrite([*system, {"role": "user", "content": joined([request, tuple(images_in(told))])}])
    return bool(request)
