"""A loss that ties together tokens from all over a batch, within the memory of a micro-batch.

The batch is scored without gradients, and the loss is differentiated with respect to those scores. A second
pass, in micro-batches, carries that gradient to the weights. By the chain rule the result is exact.
"""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from saltus.engine import Engine, Scores
from saltus.engine.passes import MicroBatch
from saltus.engine.scoring import places_of
from saltus.records import Call


def as_one(engine: Engine, calls: Sequence[Call], entropy: bool, in_two_passes: bool) -> Iterator[MicroBatch]:
    """Like `Engine.micro_batches`, with one of them."""
    everything = list(range(len(calls)))
    if not in_two_passes and engine.fits_one_pass(calls):
        yield everything, engine.score(calls, entropy=entropy)
        return
    with torch.no_grad():
        found = engine.score(calls, entropy=entropy)
    logprobs = found.logprobs.requires_grad_()
    entropies = None if found.entropies is None else found.entropies.requires_grad_()
    yield everything, Scores(logprobs, entropies)
    _carry(engine, calls, logprobs.grad, None if entropies is None else entropies.grad)


def gradient_norm(engine: Engine, calls: Sequence[Call], logprobs: Tensor, loss: Tensor) -> float:
    """Of a loss of the first pass's `logprobs`, in the weights, whose gradients stay as they are."""
    weights = list(engine.parameters.values())
    kept = [weight.grad for weight in weights]
    try:
        for weight in weights:
            weight.grad = None
        _carry(engine, calls, torch.autograd.grad(loss, logprobs, retain_graph=True)[0], None)
        return float(engine.gradient_norm())
    finally:
        for weight, gradient in zip(weights, kept, strict=True):
            weight.grad = gradient


def _carry(
    engine: Engine, calls: Sequence[Call], of_logprobs: Tensor | None, of_entropies: Tensor | None
) -> None:
    places = places_of(calls)
    for indices, scores in engine.micro_batches(calls, entropy=of_entropies is not None):
        rows = [place for index in indices for place in places[index]]
        part = 0 * scores.logprobs.sum()
        for found, gradient in ((scores.logprobs, of_logprobs), (scores.entropies, of_entropies)):
            if found is not None and gradient is not None:
                part = part + found @ gradient[rows]
        part.backward()
