"""Matching texts by the cosine of their embeddings."""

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
    """A function from texts to vectors, given itself, its `module:name`, or the name of a model."""
    if not isinstance(encoder, str):
        return encoder
    if ":" in encoder or encoder.endswith(".py"):
        return parts.load(encoder, {}, "encoder")
    # Found by name, so that torch is imported only for those who ask for a model.
    return parts.load("saltus.engine.embedding:encoder", {}, "encoder")(encoder)


def embed(texts: list[str], encoder: Encoder) -> Floats:
    """A vector of length 1 for each text, or of length 0 where the encoder gives that."""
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
    """Two of these texts are similar if their cosine reaches the threshold."""
    unit = dict(zip(texts, embed(texts, encoder), strict=True))
    return lambda text, founder: bool(unit[text] @ unit[founder] >= threshold - 1e-12)
