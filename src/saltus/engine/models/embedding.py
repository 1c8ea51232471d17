"""Text embeddings from a Hugging Face model, for matching steps by meaning."""

import logging
from collections.abc import Callable
from functools import cache

import numpy as np
import torch
from numpy.typing import NDArray
from transformers import AutoModel

from saltus.engine.models import hub, loading

BATCH = 8
CACHED_TEXTS = 20_000


@cache
def encoder(name: str) -> Callable[[list[str]], NDArray[np.float32]]:
    """Load a function from texts to their mean-pooled last hidden states. It runs on the CPU."""
    with loading.reading("encoder", name):
        source = hub.options_for(name)
        model = loading.load_model(name, source, AutoModel, dtype=torch.float32).eval()
        tokenizer = loading.load_tokenizer(name, source)
    limit = min(tokenizer.model_max_length, getattr(model.config, "max_position_embeddings", 512))

    @cache
    def warn_once() -> None:
        logging.getLogger("saltus").warning(f"{name} embeds only the first {limit} tokens of longer texts")

    @torch.inference_mode()
    def compute(texts: list[str]) -> NDArray[np.float32]:
        vectors = np.empty((len(texts), model.config.hidden_size), dtype=np.float32)
        order = sorted(range(len(texts)), key=lambda i: len(texts[i]))  # This minimises padding.
        for start in range(0, len(order), BATCH):
            rows = order[start : start + BATCH]
            batch = [texts[i].encode(errors="replace").decode() for i in rows]  # No lone surrogates.
            inputs = tokenizer(batch, padding=True, truncation=True, max_length=limit, return_tensors="pt")
            mask = inputs["attention_mask"].unsqueeze(-1)
            if mask.shape[1] == limit:
                warn_once()
            vectors[rows] = ((model(**inputs).last_hidden_state * mask).sum(1) / mask.sum(1)).numpy()
        return vectors

    cached: dict[str, NDArray[np.float32]] = {}

    def encode(texts: list[str]) -> NDArray[np.float32]:
        """Embed only the texts that are not cached, since groups and updates repeat many."""
        if len(cached) > CACHED_TEXTS:
            cached.clear()
        new = [text for text in dict.fromkeys(texts) if text not in cached]
        cached.update(zip(new, compute(new), strict=True))
        return np.array([cached[text] for text in texts])

    return encode
