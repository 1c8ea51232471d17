"""Training a tree a slice at a time, with no slice computed twice.

A slice reads the keys, values and hidden states of its stem from the cache, as constants. The gradient that
reaches them is kept, and added when the slice before it, which holds those nodes, goes backward. So slices
are trained last to first, and only one slice's activations exist at a time.
"""

from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from saltus.engine.store import Store


@dataclass
class Seam:
    cached: Store
    stem: Tensor
    """The stem's rows in the cache."""
    owed: dict[object, Tensor]
    owed_to: Tensor
    """The gradients that later slices left, and the nodes of this slice or its stem that they belong to."""
    left: dict[object, Tensor] = field(default_factory=dict)
    """The gradients of the stem, once this slice has gone backward."""

    def join(self, name: object, own: Tensor) -> Tensor:
        """The rows of the stem, and then the slice's own."""
        return _Join.apply(own, self, name) if len(self.stem) or self.owed else own


class _Join(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, own: Tensor, seam: Seam, name: object) -> Tensor:
        ctx.seam, ctx.key = seam, name
        return torch.cat([seam.cached.read(name, seam.stem), own]) if len(seam.stem) else own.view_as(own)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        seam: Seam = ctx.seam
        total = grad.float()  # Summed over many slices, which bfloat16 would round away.
        if ctx.key in seam.owed:
            total = total.index_add(0, seam.owed_to, seam.owed.pop(ctx.key))
        if len(seam.stem):
            seam.left[ctx.key] = total[: len(seam.stem)] + seam.left.get(ctx.key, 0)
        return total[len(seam.stem) :].to(grad.dtype), None, None
