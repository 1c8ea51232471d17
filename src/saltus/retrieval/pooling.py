"""From hidden states to term weights, with only a chunk of the logits in memory, forward or backward."""

import itertools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from saltus.engine.head import Head


def term_weights(head: Head, hidden: Tensor, lengths: Sequence[int], margin: float | None = None) -> Tensor:
    """`log(1 + relu(max over positions of the logits))`, a row for each text's run of `hidden`.

    With a `margin`, each logit is replaced by its log-probability plus the margin.
    """
    trains = torch.is_grad_enabled() and hidden.requires_grad
    peaks, places = _find_peaks(head, hidden, lengths, margin, trains)
    if places is None or not peaks.any():
        return peaks.log1p()
    if margin is None:
        return _Peaks.apply(hidden, head.weight, head.bias, head, peaks, places).log1p()
    texts, terms = torch.nonzero(peaks, as_tuple=True)
    logprobs, _ = head.score_free(hidden, hidden.new_ones(len(hidden)), places[texts, terms], terms, False)
    return peaks.index_put((texts, terms), (logprobs + margin).relu()).log1p()


@torch.no_grad()
def _find_peaks(
    head: Head, hidden: Tensor, lengths: Sequence[int], margin: float | None, with_places: bool
) -> tuple[Tensor, Tensor | None]:
    peaks = torch.zeros(len(lengths), len(head.weight), device=hidden.device)  # Starting at 0 is the ReLU.
    places = torch.zeros_like(peaks, dtype=torch.long) if with_places else None
    owners = [text for text, length in enumerate(lengths) for _ in range(length)]
    for first in range(0, len(hidden), head.chunk_rows):
        logits, start = head.logits(hidden[first : first + head.chunk_rows]), 0
        if margin is not None:
            logits = logits.log_softmax(1).add_(margin)
        for text, run in itertools.groupby(owners[first : first + len(logits)]):
            own = logits[start : start + len(list(run))]
            highest = own.amax(0)
            if places is not None:  # Much slower than the maximum, so only where it will be used.
                [risen] = torch.nonzero(highest > peaks[text], as_tuple=True)
                places[text, risen] = own.T[risen].argmax(1) + first + start
            peaks[text] = torch.maximum(peaks[text], highest)
            start += len(own)
    return peaks, places


class _Peaks(torch.autograd.Function):
    """A term's gradient reaches only the position where it peaked, so the backward pass needs no logits."""

    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        head: Head,
        peaks: Tensor,
        places: Tensor,
    ) -> Tensor:
        ctx.save_for_backward(hidden, weight, peaks, places)
        ctx.head = head
        return peaks.clone()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        hidden, weight, peaks, places = ctx.saved_tensors
        grad = grad * (peaks > 0) * ctx.head.scale
        if ctx.head.softcap:
            grad = grad * (1 - (peaks / ctx.head.softcap) ** 2)
        texts, terms = torch.nonzero(grad, as_tuple=True)
        positions, values = places[texts, terms], grad[texts, terms]
        _, for_weight, for_bias = ctx.needs_input_grad[:3]
        return (
            _sparse_product(positions, terms, values, weight, len(hidden)),
            _sparse_product(terms, positions, values, hidden, len(weight)) if for_weight else None,
            grad.sum(0) if for_bias else None,
            *(None,) * 3,
        )


def _sparse_product(rows: Tensor, columns: Tensor, values: Tensor, table: Tensor, height: int) -> Tensor:
    """A sparse matrix times `table`. Sparse tensors lack kernels for some devices and precisions."""
    rows, order = rows.sort(stable=True)
    starts = torch.searchsorted(rows, torch.arange(height, device=rows.device))
    return torch.nn.functional.embedding_bag(
        columns[order], table, starts, mode="sum", per_sample_weights=values[order].to(table.dtype)
    )
