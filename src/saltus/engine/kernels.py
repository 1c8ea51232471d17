"""Faster linear layers for CPUs, with the same results up to rounding.

PyTorch sends float32 products to MKL, which on AMD processors runs at half the rate of oneDNN, the other
library that PyTorch ships. oneDNN reads the weights where they are, either way round, so nothing is copied.
"""

import platform
from contextlib import suppress
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor, nn

SMALLEST_WEIGHT = 2**15
"""Below this many entries, starting oneDNN costs more than it saves."""
PACKED_FOR_ROWS = 64
"""The batch size that oneDNN is told to expect of a packed weight. Any other works too."""


@cache
def _has_onednn() -> bool:
    if platform.machine().lower() not in ("x86_64", "amd64") or not torch.backends.mkldnn.is_available():
        return False
    try:  # `torch.compile` emits this operator, but it is not public: try it before relying on it.
        x, weight = torch.arange(6.0).view(2, 3), torch.arange(12.0).view(3, 4).T
        return torch.equal(torch.ops.mkldnn._linear_pointwise(x, weight, None, "none", [], ""), x @ weight.T)
    except (AttributeError, RuntimeError):
        return False


def _suits(weight: Tensor) -> bool:
    return (
        weight.is_cpu
        and weight.dtype == torch.float32
        and weight.numel() >= SMALLEST_WEIGHT
        and _has_onednn()
    )


def product(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`x @ weight.T + bias`, outside autograd."""
    if weight.is_mkldnn or (_suits(weight) and torch.backends.mkldnn.enabled):
        return torch.ops.mkldnn._linear_pointwise.default(x.contiguous(), weight, bias, "none", [], "")
    return nn.functional.linear(x, weight, bias)


def add_product(total: Tensor | None, grad: Tensor, weight: Tensor) -> Tensor:
    """`total + grad @ weight` in float32, in place. This way round, oneDNN wins only with AVX-512."""
    if weight.dtype == torch.float32 and torch.backends.cpu.get_cpu_capability() != "AVX512":
        return grad @ weight if total is None else total.addmm_(grad, weight)
    term = product(grad.to(weight.dtype), weight.T).float()
    return term if total is None else total.add_(term)


def pack(weight: Tensor) -> Tensor:
    """The weight in the layout that `product` reads fastest, which nothing else may be able to read."""
    if _has_onednn() and torch.backends.mkldnn.enabled:
        with suppress(AttributeError, RuntimeError):  # oneDNN has no bfloat16 on processors before AVX-512.
            return torch.ops.mkldnn._reorder_linear_weight(weight, PACKED_FOR_ROWS)
    return weight


def _forward(
    x: Tensor, weight: Tensor, bias: Tensor | None, down: Tensor | None, up: Tensor | None, scale: float
) -> tuple[Tensor, Tensor | None]:
    output = product(x, weight, bias)
    if down is None or up is None:
        return output, None
    narrow = x.reshape(-1, x.shape[-1]) @ down.T
    output.view(len(narrow), -1).addmm_(narrow, up.T, alpha=scale)
    return output, narrow


class _Linear(torch.autograd.Function):
    """A linear layer and its LoRA as one step, which adds in place where `peft` makes three temporaries."""

    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        down: Tensor | None,
        up: Tensor | None,
        scale: float,
    ) -> Tensor:
        output, narrow = _forward(x, weight, bias, down, up, scale)
        ctx.save_for_backward(
            x if weight.requires_grad or down is not None else None, weight, down, up, narrow
        )
        ctx.scale, ctx.shape = scale, x.shape
        return output

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, weight, down, up, narrow = ctx.saved_tensors
        for_x, for_weight, for_bias = ctx.needs_input_grad[:3]
        grad = grad.reshape(-1, len(weight))
        x = None if x is None else x.reshape(len(grad), -1)
        grad_x = product(grad, weight.T) if for_x else None
        grad_down = grad_up = None
        if down is not None and x is not None:
            grad_narrow = (grad @ up).mul_(ctx.scale)
            grad_down, grad_up = grad_narrow.T @ x, ((narrow * ctx.scale).T @ grad).T
            if grad_x is not None:
                grad_x.addmm_(grad_narrow, down)
        return (
            None if grad_x is None else grad_x.view(ctx.shape),
            product(grad.T, x.T) if for_weight else None,
            grad.sum(0) if for_bias else None,
            grad_down,
            grad_up,
            None,
        )


def linear(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    down: Tensor | None = None,
    up: Tensor | None = None,
    scale: float = 1.0,
) -> Tensor:
    """`x @ (weight + scale * up @ down).T + bias`."""
    if torch.is_grad_enabled():
        return _Linear.apply(x, weight, bias, down, up, scale)
    return _forward(x, weight, bias, down, up, scale)[0]


def accelerate(decoder: nn.Module) -> None:
    """Send a float32 model's large linear layers, with their adapters, through `linear`."""
    for module in decoder.modules():
        base = getattr(module, "base_layer", module)
        is_lora = hasattr(module, "lora_A") and not module.lora_magnitude_vector
        if type(base) is nn.Linear and _suits(base.weight) and (base is module or is_lora):
            module.forward = partial(_plain if base is module else _adapted, module)


def _plain(layer: Any, x: Tensor) -> Tensor:
    return linear(x, layer.weight, layer.bias)


def _adapted(layer: Any, x: Tensor) -> Tensor:
    base = layer.base_layer
    if layer.disable_adapters:
        return linear(x, base.weight, base.bias)
    [name] = layer.active_adapters
    return linear(
        x, base.weight, base.bias, layer.lora_A[name].weight, layer.lora_B[name].weight, layer.scaling[name]
    )
