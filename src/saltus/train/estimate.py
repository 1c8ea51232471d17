"""`saltus train --dry-run`: the memory that a recipe needs, from its model's configuration alone."""

from dataclasses import dataclass
from typing import Any

import torch

from saltus.engine import hub, loading, tiny
from saltus.engine.budgets import GPU_BATCH, cache_bytes
from saltus.engine.head import CHUNK_LOGITS
from saltus.engine.network import find_layers
from saltus.train import slots
from saltus.train.settings import Recipe

LEAST_CACHE = 32768


@dataclass(frozen=True)
class Estimate:
    """In bytes, for one device."""

    weights: int
    trained: int
    trainer: dict[str, float]
    sampler: dict[str, float]
    """Empty unless Saltus places samplers of its own."""

    def __str__(self) -> str:
        lines = [f"{self.weights:,} weights, of which {self.trained:,} train. On a GPU, in GB:"]
        for role, parts in {"Each trainer": self.trainer, "Each sampler": self.sampler}.items():
            lines += [f"{role:<36}{sum(parts.values()) / 1e9:8.2f}"] * bool(parts)
            lines += [f"  {name:<34}{size / 1e9:8.2f}" for name, size in parts.items() if size]
        return "\n".join(
            [*lines, "Leave a tenth more for CUDA itself. A critic or a local judge comes on top."]
        )


def estimate(recipe: Recipe) -> Estimate:
    with torch.device("meta"):
        model = _shape_of(recipe.model.name)
        _, trunk = loading.make_trainable(model, recipe.model, 0)
    engine, config, ranks = recipe.engine, model.config.get_text_config(), recipe.cluster.ranks
    width, layers = 4 if engine.dtype == "float32" else 2, find_layers(model)
    stored, in_layers = width if recipe.model.lora_rank else 4, set(layers.parameters())

    def total(trains: bool, count: int) -> float:
        """Only layers are sharded, or quantised."""
        size = {True: 0.55 if recipe.model.quantize else stored, False: stored}
        return sum(
            own.numel() * (4 if trains else size[own in in_layers]) / (count if own in in_layers else 1)
            for own in model.parameters()
            if own.requires_grad == trains
        )

    objectives = (slots.make_objective(own.objective) for own in recipe.staged().values())
    has_reference = any(own.needs("reference_logprobs") for own in objectives)
    tokens, hidden = engine.batch_tokens or GPU_BATCH, config.hidden_size
    inside = 10 * hidden + 4 * (getattr(config, "intermediate_size", None) or 4 * hidden)
    kept = inside if engine.checkpoint_activations is False else hidden
    cache = (engine.cache_tokens or LEAST_CACHE) * cache_bytes(config, width, engine.cache_bits)
    cache_name = "cache" if engine.cache_tokens else f"cache, for {LEAST_CACHE:,} tokens"
    trainer = {
        "weights": total(False, ranks) + total(True, ranks),
        "gradients and optimiser": 3 * total(True, ranks),
        "reference": has_reference * total(True, ranks),
        "gathered layers": (ranks > 1) * 2 * stored * sum(own.numel() for own in layers[:1].parameters()),
        "activations": tokens * width * ((len(layers) - trunk) * kept + inside),
        "logits": 3 * 4 * CHUNK_LOGITS["cuda"],
        cache_name: cache,
    }
    sampler = (
        {"weights": total(False, 1) + total(True, 1), cache_name: cache} if recipe.cluster.samplers else {}
    )
    counts = [(own.numel(), own.requires_grad) for own in model.parameters()]
    return Estimate(sum(n for n, _ in counts), sum(n for n, trains in counts if trains), trainer, sampler)


def _shape_of(name: str) -> Any:
    if shape := tiny.tiny_shape(name):
        return tiny.tiny_model(tiny.tiny_tokenizer(), *shape, 0)
    with loading.reading("model", name):
        config = loading.load_config(name, hub.options_for(name))
        return loading.auto_class(config).from_config(config, trust_remote_code=False)
