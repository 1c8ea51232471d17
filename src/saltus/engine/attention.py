"""The attention function that Saltus registers with `transformers`. It handles the KV cache and the mask."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from saltus.engine.slice_gradients import SliceBoundary
from saltus.engine.store import Store

NAME = "saltus_tree"

# Arguments that models pass on to attention and that do not change what it computes.
_HARMLESS = {"position_ids", "cache_position", "use_cache", "output_attentions", "output_hidden_states",
             "output_router_logits", "return_dict", "dropout", "encoder_attention_mask"}  # fmt: skip


class UnsupportedError(Exception):
    """The model computes something that tree attention would get wrong."""


Attend = Callable[[Tensor, Any, Any, float, int | None, float | None], Tensor]
"""A function from (query, key, value, scale, sliding window, logit softcap) to the attention output.

Queries are [token, head, head dim], in the chains' order. Keys and values are [node, head, head dim].
"""


@dataclass
class TreePass:
    """The state of one forward pass. It is passed as a keyword, so a checkpointed layer gets it again."""

    attend: Attend
    layers: range
    hidden: Tensor | None = None
    """The first layer's input, if the pass starts part way up. Afterwards, the last layer's output."""
    store: Store | None = None
    nodes: Tensor | None = None
    """The rows of `store` that get this pass's keys and values."""
    boundary: SliceBoundary | None = None
    keeps_activations: bool = False
    """Whether the pass is small enough to do without activation checkpointing."""
    rotation: tuple[Tensor, Tensor] | None = None
    """The rotary embedding in the form that fused layers use. The first of them computes it for all."""

    def attention(
        self,
        module: nn.Module,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        scale: float,
        window: int | None,
        softcap: float | None = None,
    ) -> Tensor:
        """Compute one layer's attention from the new tokens to themselves and their ancestors."""
        if self.store is not None and self.nodes is not None:
            keys = self.store.write((module, "key"), self.nodes, key)
            values = self.store.write((module, "value"), self.nodes, value)
            return self.attend(query, keys, values, scale, window, softcap)
        if self.boundary is not None:
            key, value = (
                self.boundary.join((module, "key"), key),
                self.boundary.join((module, "value"), value),
            )
        return self.attend(query, key, value, scale, window, softcap)


def tree_attention(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    *,
    tree: TreePass | None = None,
    scaling: float | None = None,
    sliding_window: int | None = None,
    softcap: float | None = None,
    is_causal: bool | None = None,
    **others: Any,
) -> tuple[Tensor, None]:
    if tree is None or attention_mask is not None or is_causal is False:
        raise UnsupportedError("its attention makes a mask of its own")
    unknown = [name for name, argument in others.items() if argument is not None and name not in _HARMLESS]
    if unknown:
        raise UnsupportedError(f"its attention takes an unknown argument, {unknown[0]}")
    if sliding_window is None and _has_window(module):
        raise UnsupportedError("its sliding window is not passed to attention")
    query, key, value = (states[0].transpose(0, 1).to(value.dtype) for states in (query, key, value))
    scale = query.shape[-1] ** -0.5 if scaling is None else scaling
    with torch.autocast(query.device.type, enabled=False):
        return tree.attention(module, query, key, value, scale, sliding_window, softcap)[None], None


def _has_window(module: Any) -> bool:
    """Read the configuration, since a probe is too short to notice a window of thousands of tokens."""
    settings = vars(getattr(module, "config", module))
    if settings.get("layer_types"):
        return bool(settings["layer_types"][module.layer_idx] == "sliding_attention")
    return bool(settings.get("sliding_window"))
