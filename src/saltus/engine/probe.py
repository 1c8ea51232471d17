"""Finding out, when a model loads, whether a token tree gives what the model itself gives."""

import logging
import random

import torch
from torch import Tensor

from saltus.engine.attention import UnsupportedError
from saltus.engine.budgets import Budgets, has_room_to_pack
from saltus.engine.cache import TreeCache
from saltus.engine.generation import DIVERGED, Generation, Request
from saltus.engine.network import Network, find_layers
from saltus.engine.settings import EngineSettings
from saltus.engine.tree import pack
from saltus.errors import SaltusError, describe
from saltus.records import Ids

log = logging.getLogger("saltus")

NARROWEST = 257
"""A narrower model spends its time in Python, and gains nothing from the fast paths of a CPU."""


@torch.no_grad()
def check_head(network: Network) -> None:
    """Refuse a model that does something to its logits that `Head` does not know of."""
    network.use_tree_attention(False)
    row = _rows(network)[0]
    with network.autocast():
        expected = network.model(input_ids=network.tensor(row)[None], use_cache=False).logits[0]
    if expected.isnan().any():
        raise SaltusError(DIVERGED)
    if not _agree(network, network.head.logits(network.row(row)), expected):
        raise SaltusError(
            f"{type(network.model).__name__} changes its logits in a way that Saltus cannot follow"
        )


@torch.no_grad()
def why_not_tree(network: Network, trunk: int) -> str | None:
    """Why the model must run row by row, or `None` if it need not."""
    if reason := _known_obstacle(network):
        return reason
    rows = _rows(network)
    network.use_tree_attention(False)
    expected = torch.stack([network.row(row)[-1] for row in rows])
    network.use_tree_attention(True)
    try:
        tree = pack(rows)
        packed = network.tree(tree.tokens, tree.chains)[[tree.paths[row][-1] for row in rows]]
        cached = _from_cache(network, rows, trunk)
    except UnsupportedError as error:
        return str(error)
    except Exception as error:  # Model code that was not written for another attention fails in any way.
        return f"it failed on a token tree ({describe(error)})"
    if not (_agree(network, packed, expected) and _agree(network, cached, expected)):
        return "a token tree changed its output"
    return None


def enable_cpu_paths(network: Network, settings: EngineSettings, trunk: int) -> None:
    """Turn on each fast path that gives the output and the gradient of the plain one."""
    if network.config.hidden_size < NARROWEST:
        return
    fuses = settings.fuse_layers and network.can_fuse_layers()

    def results() -> list[Tensor]:
        return _sampled(network, trunk) + (_top_gradients(network) if fuses else [])

    expected = results()

    def passes(path: str) -> bool:
        try:
            if all(_agree(network, *pair) for pair in zip(results(), expected, strict=True)):
                return True
            reason = "it gave other results"
        except Exception as error:  # These paths use operators that PyTorch does not promise to keep.
            reason = f"{describe(error):.200}"
        log.warning("running without %s, which is slower: %s", path, reason)
        return False

    network.fuse_layers(fuses)
    if fuses and not passes("fused layers"):
        network.fuse_layers(False)
    if network.fused and (
        has_room_to_pack(network) if settings.pack_weights is None else settings.pack_weights
    ):
        network.packing.enabled = True
        if not passes("packed weights"):
            network.packing.enabled = False
            network.fuse_layers(True)  # New ones, which frees the copies.
    if network.fused or network.precision == torch.float32:
        network.decodes_in_place = True
        network.decodes_in_place = passes("attention in place")
    network.head.projection.free_copy()  # A run whose replies are all choices never reads it.


@torch.no_grad()
def _sampled(network: Network, trunk: int) -> list[Tensor]:
    """Hidden states and logits, as sampling computes them."""
    hidden = _from_cache(network, _rows(network), trunk)
    return [hidden, network.head.logits(hidden)]


def _top_gradients(network: Network) -> list[Tensor]:
    """The gradients of the top layer's input and of its weights. The other layers run the same code."""
    tree, top = pack(_rows(network)), network.layers[-1:]
    inputs, direction = torch.randn(
        2, len(tree.tokens), network.config.hidden_size, generator=torch.Generator().manual_seed(0)
    )
    weights = [weight for weight in find_layers(network.model)[-1].parameters() if weight.requires_grad]
    with torch.enable_grad():
        below = inputs.to(network.head.weight.dtype).requires_grad_()
        hidden = network.tree(tree.tokens, tree.chains, top, below)
        grad_below, *grads = torch.autograd.grad((hidden * direction).sum(), [below, *weights])
    return [grad_below, torch.cat([grad.flatten() for grad in grads])]


def _from_cache(network: Network, rows: list[Ids], trunk: int) -> Tensor:
    """Each row's last hidden state. Passes this small make later tokens read earlier ones from the cache."""
    cache = TreeCache(network, Budgets(cache_tokens=64, batch_tokens=len(pack(rows).tokens) // 2 + 1), trunk)
    generations = [Generation(Request(row, seed=0, max_tokens=1), frozenset(), str) for row in rows]
    return cache.read([generation for generation in generations if cache.admit(generation)])


def why_not_flex(network: Network) -> str | None:
    """Why FlexAttention cannot train this model here. It needs a compiler, and refuses some head widths."""
    tree = pack(_rows(network, scale=20))
    weights = [weight for weight in network.model.parameters() if weight.requires_grad]
    results = []
    try:
        for flex in (False, True):
            network.uses_flex = flex
            hidden = network.tree(tree.tokens, tree.chains)
            gradients = torch.autograd.grad(hidden[:, 0].sum(), weights, allow_unused=True)
            results.append(
                torch.stack([g.norm() for g in (hidden.detach().float(), *gradients) if g is not None])
            )
    except Exception as error:
        return f"{describe(error):.200}"
    finally:
        network.uses_flex = False
    return None if _agree(network, *results) else "it gave other results"


def _known_obstacle(network: Network) -> str | None:
    """What only shows on inputs longer than a probe, or hides in the rounding of bfloat16."""
    config = network.config
    kinds = set(getattr(config, "layer_types", None) or ()) - {"full_attention", "sliding_attention"}
    if kinds:
        return f"it has layers of the kind {min(kinds)}"
    rope = getattr(config, "rope_parameters", None) or {}
    for parameters in [rope, *(value for value in rope.values() if isinstance(value, dict))]:
        if parameters.get("rope_type") in ("dynamic", "longrope"):
            return "its rotary embedding depends on the length of the input"
    if not network.layers or not network.model.is_backend_compatible():
        return "it does not use the attention interface of transformers"
    return None


def _rows(network: Network, scale: int = 1) -> list[Ids]:
    draw = random.Random(0)
    stem, *twigs = (
        tuple(draw.choices(range(len(network.head.weight)), k=length * scale)) for length in (4, 3, 2, 1)
    )
    return [stem + twig for twig in twigs]


def _agree(network: Network, found: Tensor, expected: Tensor) -> bool:
    tolerance = 3e-4 if network.precision == torch.float32 else 0.08
    return bool((found.float() - expected.float()).norm() <= tolerance * expected.float().norm())
