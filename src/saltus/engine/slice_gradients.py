"""Training a tree a slice at a time, with no slice computed twice.

A slice reads the keys, values and hidden states of its prefix from the KV cache, as constants. The gradient
that reaches them is kept, and added when the slice before it, which holds those nodes, goes backward. So
slices are trained last to first, and only one slice's activations exist at a time.
"""

from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from saltus.engine.store import Store


@dataclass
class SliceBoundary:
    """Connects one slice to its cached prefix, and to the gradients of the slices after it."""

    cache: Store
    prefix: Tensor
    """The prefix's rows in the KV cache."""
    later_grads: dict[object, Tensor]
    later_nodes: Tensor
    """The nodes, of this slice or its prefix, to which `later_grads` belong."""
    prefix_grads: dict[object, Tensor] = field(default_factory=dict)
    """The gradients of the prefix, once this slice's backward pass has run."""

    def join(self, name: object, states: Tensor) -> Tensor:
        """Prepend the prefix's cached rows to the slice's `states`."""
        return _Join.apply(states, self, name) if len(self.prefix) or self.later_grads else states


class _Join(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, states: Tensor, boundary: SliceBoundary, name: object) -> Tensor:
        ctx.boundary, ctx.key, prefix = boundary, name, boundary.prefix
        return (
            torch.cat([boundary.cache.read(name, prefix), states]) if len(prefix) else states.view_as(states)
        )

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        boundary: SliceBoundary = ctx.boundary
        total = grad.float()  # Summed over many slices, which bfloat16 would round away.
        if ctx.key in boundary.later_grads:
            total = total.index_add(0, boundary.later_nodes, boundary.later_grads.pop(ctx.key))
        length = len(boundary.prefix)
        if length:
            boundary.prefix_grads[ctx.key] = total[:length] + boundary.prefix_grads.get(ctx.key, 0)
        return total[length:].to(grad.dtype), None, None
