"""Max-pooling logits into term weights, with only a chunk of logits in memory, forward or backward."""

import itertools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from saltus.engine.head import Head


def term_weights(head: Head, hidden: Tensor, lengths: Sequence[int], margin: float | None = None) -> Tensor:
    """`log(1 + relu(max over positions of the logits))`, a row for each text's span of `hidden`.

    With a `margin`, each logit is replaced by its log-probability plus the margin.
    """
    needs_grad = torch.is_grad_enabled() and hidden.requires_grad
    maxima, argmax = _max_pool(head, hidden, lengths, margin, needs_grad)
    if argmax is None or not maxima.any():
        return maxima.log1p()
    if margin is None:
        return _MaxPool.apply(hidden, head.weight, head.bias, head, maxima, argmax).log1p()
    texts, terms = torch.nonzero(maxima, as_tuple=True)
    logprobs, _ = head.target_logprobs(
        hidden, hidden.new_ones(len(hidden)), argmax[texts, terms], terms, False
    )
    return maxima.index_put((texts, terms), (logprobs + margin).relu()).log1p()


@torch.no_grad()
def _max_pool(
    head: Head, hidden: Tensor, lengths: Sequence[int], margin: float | None, with_argmax: bool
) -> tuple[Tensor, Tensor | None]:
    maxima = torch.zeros(len(lengths), len(head.weight), device=hidden.device)  # Starting at 0 is the ReLU.
    argmax = torch.zeros_like(maxima, dtype=torch.long) if with_argmax else None
    text_of_token = [text for text, length in enumerate(lengths) for _ in range(length)]
    for offset in range(0, len(hidden), head.chunk_rows):
        logits, start = head.logits(hidden[offset : offset + head.chunk_rows]), 0
        if margin is not None:
            logits = logits.log_softmax(1).add_(margin)
        for text, tokens in itertools.groupby(text_of_token[offset : offset + len(logits)]):
            text_logits = logits[start : start + len(list(tokens))]
            highest = text_logits.amax(0)
            if argmax is not None:  # Much slower than the maximum, so only where it will be used.
                [improved] = torch.nonzero(highest > maxima[text], as_tuple=True)
                argmax[text, improved] = text_logits.T[improved].argmax(1) + offset + start
            maxima[text] = torch.maximum(maxima[text], highest)
            start += len(text_logits)
    return maxima, argmax


class _MaxPool(torch.autograd.Function):
    """The max-pool's backward pass, which needs no logits: a term's gradient reaches only its argmax."""

    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        head: Head,
        maxima: Tensor,
        argmax: Tensor,
    ) -> Tensor:
        ctx.save_for_backward(hidden, weight, maxima, argmax)
        ctx.head = head
        return maxima.clone()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        hidden, weight, maxima, argmax = ctx.saved_tensors
        grad = grad * (maxima > 0) * ctx.head.scale
        if ctx.head.softcap:
            grad = grad * (1 - (maxima / ctx.head.softcap) ** 2)
        texts, terms = torch.nonzero(grad, as_tuple=True)
        positions, values = argmax[texts, terms], grad[texts, terms]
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
