"""Differentiates a loss that couples tokens across a whole minibatch, within the memory of a micro-batch.

The first pass scores the batch without gradients, and the loss is differentiated with respect to the scores.
A second pass, in micro-batches, carries that gradient to the weights. By the chain rule the result is exact.
"""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from saltus.engine import Engine, Scores
from saltus.engine.passes import MicroBatch
from saltus.engine.scoring import token_ranges
from saltus.records import Call


def whole_batch(
    engine: Engine, calls: Sequence[Call], entropy: bool, two_passes: bool
) -> Iterator[MicroBatch]:
    """Yield all the calls as one micro-batch. One pass is used if they fit, unless `two_passes` is set."""
    indices = list(range(len(calls)))
    if not two_passes and engine.fits_one_pass(calls):
        yield indices, engine.score(calls, entropy=entropy)
        return
    with torch.no_grad():
        scores = engine.score(calls, entropy=entropy)
    logprobs = scores.logprobs.requires_grad_()
    entropies = None if scores.entropies is None else scores.entropies.requires_grad_()
    yield indices, Scores(logprobs, entropies)
    _second_pass(engine, calls, logprobs.grad, None if entropies is None else entropies.grad)


def gradient_norm(
    engine: Engine, calls: Sequence[Call], scores: Scores, weights: Tensor, losses: Tensor
) -> float:
    """Measure the gradient of token losses that come from first-pass scores. Accumulated gradients stay."""
    parameters = list(engine.parameters.values())
    accumulated = [parameter.grad for parameter in parameters]
    try:
        for parameter in parameters:
            parameter.grad = None
        [logprob_grads] = torch.autograd.grad(weights @ losses, scores.logprobs, retain_graph=True)
        _second_pass(engine, calls, logprob_grads, None)
        return float(engine.gradient_norm())
    finally:
        for parameter, gradient in zip(parameters, accumulated, strict=True):
            parameter.grad = gradient


def _second_pass(
    engine: Engine, calls: Sequence[Call], logprob_grads: Tensor | None, entropy_grads: Tensor | None
) -> None:
    positions = token_ranges(calls)
    for indices, scores in engine.micro_batches(calls, entropy=entropy_grads is not None):
        rows = [row for index in indices for row in positions[index]]
        surrogate = 0 * scores.logprobs.sum()
        for outputs, gradient in ((scores.logprobs, logprob_grads), (scores.entropies, entropy_grads)):
            if outputs is not None and gradient is not None:
                surrogate = surrogate + outputs @ gradient[rows]
        surrogate.backward()
