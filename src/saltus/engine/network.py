"""A `transformers` model, run over a token tree or over one plain row."""

import inspect
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from saltus.engine import attention
from saltus.engine.attention import Attend, TreePass
from saltus.engine.blocks import BlockAttention
from saltus.engine.fused import FusedLayer, can_fuse
from saltus.engine.head import Head
from saltus.engine.projection import Packing, accelerate
from saltus.engine.slice_gradients import Seam
from saltus.engine.store import Store
from saltus.engine.tree import Chain, Nodes
from saltus.engine.vision import Vision
from saltus.errors import SaltusError

AttentionFor = Callable[[Sequence[Chain], torch.device], Attend]


@contextmanager
def seeded(seed: int) -> Iterator[None]:
    """For making new weights, which leaves PyTorch's own random stream where it was."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        yield


def find_layers(model: Any) -> nn.ModuleList:
    count = model.config.get_text_config().num_hidden_layers
    stacks = (m for m in model.get_decoder().modules() if isinstance(m, nn.ModuleList) and len(m) == count)
    return next(stacks, nn.ModuleList())


class Network:
    """Turns tokens into final hidden states. `model` is the plain model, with any adapter inside it."""

    def __init__(
        self,
        model: Any,
        precision: torch.dtype,
        checkpoint_activations: bool = False,
        vision: Vision | None = None,
    ) -> None:
        from transformers import AttentionInterface

        AttentionInterface.register(attention.NAME, attention.tree_attention)
        self.model = model.eval()  # Always: dropout would make a token's score differ between passes.
        self.config = model.config.get_text_config()
        decoder = model.get_decoder()
        self.decoder = decoder.model if hasattr(decoder, "lm_head") else decoder  # Llama 4 gives itself.
        self.packing = Packing(precision)
        self.head, self.vision = Head(model, self.packing), vision
        self.value_head: nn.Linear | None = None
        self.device: torch.device = self.head.weight.device
        self.precision = precision
        self.layers = range(len(stack := find_layers(model)))
        self.training_attention: AttentionFor = BlockAttention
        self.cached_attention: AttentionFor = BlockAttention
        """For passes that read a KV cache, whose nodes are scattered."""
        self.uses_graphs = False
        self.uncheckpointed_tokens = 0
        """A pass of up to this many tokens keeps its activations, even with `checkpoint_activations`."""
        self.fused: dict[int, FusedLayer] = {}
        """By index, what stands in for the model's layers on a token tree."""
        self.computed = 0
        """Tokens that have gone through the top layer."""
        # The default kernel cannot cap attention scores.
        capped = getattr(self.config, "attn_logit_softcapping", None)
        self._own_attention = self.config._attn_implementation = (
            "eager" if capped else self.config._attn_implementation
        )
        self._cache_keyword = (
            "cache" if "cache" in inspect.signature(self.decoder.forward).parameters else "past_key_values"
        )
        if self.device.type == "cuda":
            # cuDNN makes a plan for each new shape, and nearly every pass has one.
            torch.backends.cuda.enable_cudnn_sdp(False)
        if precision == torch.float32:
            accelerate(self.decoder)
        for index, layer in enumerate(stack):
            layer.forward = partial(_run_layer, layer.forward, index, checkpoint_activations, self.fused)

    def can_fuse_layers(self, on_gpu: bool) -> bool:
        is_mixed = self.precision != self.head.weight.dtype
        return (on_gpu or not is_mixed) and all(map(can_fuse, find_layers(self.model)))

    def fuse_layers(self, on: bool, on_gpu: bool) -> None:
        self.fused.clear()
        for index, layer in enumerate(find_layers(self.model) if on else ()):
            self.fused[index] = FusedLayer(layer, self.packing, on_gpu)

    def use_tree_attention(self, on: bool) -> None:
        # Set on the text model alone, and left set: checkpointed layers run again in the backward pass.
        self.config._attn_implementation = attention.NAME if on else self._own_attention

    def autocast(self) -> torch.autocast:
        """Weights that train are kept in float32, where small steps are not rounded away."""
        is_mixed = self.precision != self.head.weight.dtype
        return torch.autocast(self.device.type, self.precision, enabled=is_mixed)

    def tree(
        self,
        tokens: Nodes,
        chains: Sequence[Chain],
        layers: range | None = None,
        hidden: Tensor | None = None,
        store: Store | None = None,
        seam: Seam | None = None,
    ) -> Tensor:
        """The hidden state of each new node of `chains`, after `layers`. `tokens[path]` spells a path."""
        layers = layers or self.layers
        nodes = np.concatenate([path[start:] for path, start in chains])
        if self.vision and self.vision.on_grid:
            positions = [self.vision.positions(tokens[path])[:, start:] for path, start in chains]
        else:
            positions = [np.arange(start, len(path)) for path, start in chains]
        attend = (self.training_attention if store is None else self.cached_attention)(chains, self.device)
        work = TreePass(attend, layers, hidden, store, self.tensor(nodes), seam)
        work.keeps_activations = len(nodes) <= self.uncheckpointed_tokens
        # A pass that starts part way up has no use for embeddings.
        inputs = self._inputs(tokens[nodes] if hidden is None else tokens[nodes].clip(0))
        output = self.run(inputs, self.tensor(np.concatenate(positions, axis=-1)), work)
        self.computed += len(nodes) * (layers.stop == self.layers.stop)
        return output

    def run(self, inputs: dict[str, Tensor], positions: Tensor, work: TreePass) -> Tensor:
        """The part of `tree` that is all on the device."""
        # Triton launches on the current card, whichever holds its tensors.
        with torch.cuda.device_of(positions), nullcontext() if self.fused else self.autocast():
            output = self.decoder(**inputs, position_ids=positions.unsqueeze(-2), use_cache=False, tree=work)
        if work.layers.stop == self.layers.stop:
            return output.last_hidden_state[0]
        assert work.hidden is not None
        return work.hidden

    def row(self, tokens: Sequence[int]) -> Tensor:
        """The hidden state at each position of one sequence, as the model itself computes it."""
        self.computed += len(tokens)
        with self.autocast():
            return self.decoder(**self._row_inputs(tokens, 0), use_cache=False).last_hidden_state[0]

    def extend_row(self, tokens: Sequence[int], seen: int, past: Any) -> tuple[Tensor, Any]:
        """The last hidden state, and the model's own cache if it returns one. `past` has `seen` tokens."""
        self.computed += len(tokens) - seen
        with self.autocast():
            output = self.decoder(
                **self._row_inputs(tokens, seen), use_cache=True, **{self._cache_keyword: past}
            )
        return output.last_hidden_state[0, -1], getattr(output, self._cache_keyword, None)

    def _row_inputs(self, tokens: Sequence[int], seen: int) -> dict[str, Tensor]:
        inputs = self._inputs(np.array(tokens[seen:]))
        if self.vision and self.vision.on_grid:
            inputs["position_ids"] = self.tensor(self.vision.positions(np.array(tokens)))[:, None, seen:]
        return inputs

    def _inputs(self, tokens: Nodes) -> dict[str, Tensor]:
        ids = self.tensor(tokens.clip(0))[None]
        if not len(shown := np.flatnonzero(tokens < 0)):
            return {"input_ids": ids}
        if not self.vision:
            raise SaltusError(f"a prompt has an image, and {type(self.model).__name__} is given none")
        embedded = self.decoder.get_input_embeddings()(ids)
        images = self.vision.embeddings(tokens[shown]).to(embedded)
        return {"inputs_embeds": embedded.index_copy(1, self.tensor(shown), images[None])}

    def tensor(self, numbers: Sequence[int] | Nodes) -> Tensor:
        return torch.as_tensor(numbers, dtype=torch.long, device=self.device)


def _run_layer(
    forward: Callable[..., Any],
    index: int,
    recompute: bool,
    fused: dict[int, FusedLayer],
    hidden: Tensor,
    *args: Any,
    **kwargs: Any,
) -> Any:
    """Lets a pass cover only some of the layers, which the model's own loop cannot do."""
    work: TreePass | None = kwargs.get("tree")
    if work is not None:
        if index == work.layers.stop:
            work.hidden = hidden[0]
        if index not in work.layers:
            return hidden
        if index == work.layers.start and work.hidden is not None:
            hidden = work.hidden[None]
        forward, recompute = fused.get(index, forward), recompute and not work.keeps_activations
    if recompute and torch.is_grad_enabled():
        return checkpoint(partial(forward, **kwargs), hidden, *args, use_reentrant=False)
    return forward(hidden, *args, **kwargs)
