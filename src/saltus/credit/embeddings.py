"""Matching texts by the cosine similarity of their embeddings."""

from collections.abc import Callable
from typing import Any

import numpy as np

from saltus import parts
from saltus.credit.contract import Floats
from saltus.credit.matching import Similar
from saltus.errors import SaltusError, describe

Encoder = Callable[[list[str]], Any]
ENCODER = "sentence-transformers/all-MiniLM-L6-v2"


def load_encoder(encoder: str | Encoder) -> Encoder:
    """Return a function from texts to vectors, given that function, its `module:name`, or a model's name."""
    if not isinstance(encoder, str):
        return encoder
    if ":" in encoder or encoder.endswith(".py"):
        return parts.load(encoder, {}, "encoder")
    # Loaded by name, so that torch is imported only when a model is asked for.
    return parts.load("saltus.engine.models.embedding:encoder", {}, "encoder")(encoder)


def embed(texts: list[str], encoder: Encoder) -> Floats:
    """Return a unit vector for each text. A zero vector from the encoder stays zero."""
    try:
        vectors = np.asarray(encoder(texts), dtype=np.float64)
    except SaltusError:
        raise
    except Exception as error:
        raise SaltusError(f"the encoder failed: {describe(error)}") from error
    if vectors.ndim != 2 or len(vectors) != len(texts) or not np.isfinite(vectors).all():
        raise SaltusError(
            f"the encoder must give a row of finite numbers for each text; "
            f"for {len(texts)} texts it gave an array of shape {vectors.shape}"
        )
    norms = np.linalg.norm(vectors, axis=1, keepdims=True)
    return vectors / np.where(norms > 0, norms, 1)


def by_cosine(texts: list[str], encoder: Encoder, threshold: float) -> Similar:
    """Embed the texts, and return a test of whether two of them have a cosine of at least `threshold`."""
    unit = dict(zip(texts, embed(texts, encoder), strict=True))
    return lambda text, other: bool(unit[text] @ unit[other] >= threshold - 1e-12)
