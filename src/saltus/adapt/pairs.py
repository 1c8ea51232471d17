"""Scoring, learning and answering single prompts."""

import math
from collections.abc import Callable, Iterable, Sequence

import torch
from pydantic import PositiveFloat, PositiveInt
from torch import Tensor

from saltus.adapt.fitting import Phase, batch_at
from saltus.adapt.recipe import Steps
from saltus.aio import gather
from saltus.engine import Engine
from saltus.engine.adapters import Adapter
from saltus.engine.generation import Request
from saltus.engine.template import CLOSE, OPEN
from saltus.errors import SaltusError
from saltus.records import DEMONSTRATED, Call, Ids


class Epochs(Steps):
    epochs: PositiveFloat = 2.0
    batch: PositiveInt = 4


def prompt_of(engine: Engine, text: str, room: int) -> Ids:
    """`text` as a user's message, with `room` for a reply."""
    rendered = engine.template.render([{"role": "user", "content": text}])
    closing = CLOSE + "\n\n" if rendered.rstrip().endswith(OPEN) else ""
    ids = engine.template.encode(rendered + closing, opening=True)
    if len(ids) + room > engine.context_length:
        raise SaltusError(
            f"{text[:40]!r}... and its reply take {len(ids) + room} tokens, and the model reads "
            f"{engine.context_length}; shorten it"
        )
    return ids


def call_of(engine: Engine, prompt: str, answer: str) -> Call:
    """Only the answer and its end token are scored."""
    reply = engine.template.encode_reply(answer)
    return Call(prompt_of(engine, prompt, len(reply)), reply, DEMONSTRATED * len(reply))


@torch.no_grad()
def logprobs(engine: Engine, calls: Sequence[Call]) -> list[Tensor]:
    return list(engine.score(calls).logprobs.split([len(call.reply) for call in calls]))


def mean_loss(engine: Engine, calls: Sequence[Call]) -> float:
    """Nats a token, averaged within each answer and then over the answers."""
    return -sum(float(own.mean()) for own in logprobs(engine, calls)) / len(calls)


def backward(engine: Engine, calls: Sequence[Call], loss_of: Callable[[int, Tensor], Tensor]) -> float:
    """Differentiate the sum of `loss_of` each call's index and log-probabilities."""
    total = 0.0
    for indices, scores in engine.micro_batches(calls):
        parts = scores.logprobs.split([len(calls[at].reply) for at in indices])
        loss = torch.stack(list(map(loss_of, indices, parts))).sum()
        loss.backward()
        total += loss.item()
    return total


def imitation(name: str, engine: Engine, calls: Sequence[Call], settings: Epochs, seed: int) -> Phase:
    def step(update: int) -> dict[str, float]:
        batch = [calls[at] for at in batch_at(update, settings.batch, len(calls), seed)]
        return {"loss": backward(engine, batch, lambda _, own: -own.mean() / len(batch))}

    updates = math.ceil(settings.epochs * math.ceil(len(calls) / settings.batch))
    return Phase(name, updates, settings, step, changed=engine.weights_changed)


def replies(engine: Engine, asked: Iterable[tuple[str, Adapter | None]], most: int) -> list[str]:
    """The likeliest reply to each prompt, under its adapter."""

    async def reply(prompt: Ids, adapter: Adapter | None) -> str:
        with engine.stream() as stream:
            call = await engine.sample(Request(prompt, 0, most, 0.0, stream=stream, adapter=adapter))
        return call.text.strip()

    prompts = [(prompt_of(engine, text, most), adapter) for text, adapter in asked]
    return engine.run(gather(reply(*own) for own in prompts))
