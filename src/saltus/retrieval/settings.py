"""The encoder's settings, and the metadata in a retriever's folder."""

import re
from collections.abc import Iterable
from pathlib import Path
from typing import Annotated, Literal

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt

from saltus.errors import SaltusError
from saltus.retrieval.wording import wording
from saltus.seeds import wide
from saltus.settings import Config, read_versioned

FORMAT = 1
CARD = "retriever.json"
QUERIES = "trained_queries.json"
"""The file with digests of the queries that a retriever was trained on."""
IN_RUN = "retriever"
"""The folder inside a run that holds its result."""


class Encoding(Config):
    """How a text becomes a sparse vector, and how that is scored."""

    variant: Literal["plain", "echo", "bidirectional"] = "plain"
    """`plain` is causal, `echo` pools over a second copy of the text, and `bidirectional` drops the mask."""
    margin: PositiveFloat | None = None
    """Pool log-probabilities plus this margin, in place of logits."""
    query_tokens: PositiveInt = 64
    document_tokens: PositiveInt = 256
    pieces: PositiveInt = 1
    """A longer document is indexed in up to this many pieces of `document_tokens`."""
    query_terms: PositiveInt | None = None
    """Keep only this many of a query's highest-weighted terms. Training sees them all."""
    document_terms: PositiveInt | None = None
    """Keep only this many of a document's highest-weighted terms. Training sees them all."""
    idf: bool = False
    """Weight each term of a query by its inverse document frequency in the index."""
    bits: Literal[4, 8] | None = None
    """Quantise the model's weights to this many bits."""
    bm25_share: Annotated[float, Field(gt=0, lt=1)] = 0.5
    """The weight of BM25 in a fused score."""


class Compute(Config):
    """Settings that change the cost, and the result only by rounding."""

    device: str = "auto"
    dtype: Literal["auto", "float32", "bfloat16"] = "auto"
    batch_tokens: PositiveInt | None = None
    checkpoint_activations: bool | None = None
    cache_gb: NonNegativeFloat = 2.0
    """Main memory for caching the frozen layers' activations during training."""


class Card(Config):
    """The metadata that makes a model or an adapter a retriever."""

    format: int = FORMAT
    encoder: Encoding
    frozen_layers: NonNegativeInt
    """The low layers that did not train. They stay causal in every variant."""
    updates: NonNegativeInt | None = None
    """How many updates its run had done."""


def trained_at(retriever: Path) -> int:
    """When a retriever was saved. Caches use it as a key, so that they notice retraining."""
    return (find_retriever(retriever)[0] / CARD).stat().st_mtime_ns


def find_retriever(path: Path) -> tuple[Path, Card]:
    """A retriever's folder and metadata, given that folder or the run that made it."""
    for folder in (path, path / IN_RUN):
        if (folder / CARD).is_file():
            card = read_versioned(folder / CARD, Card, "train the retriever again")
            if folder != path and _has_trained_further(path, card):
                raise SaltusError(
                    f"{path} is not finished; finish it with --resume, or give its earlier result, {folder}"
                )
            return folder.resolve(), card
    raise SaltusError(f"{path} has no {CARD}; give the folder of a finished `saltus retriever train`")


def _has_trained_further(run: Path, card: Card) -> bool:
    metrics = run / "metrics.jsonl"
    return card.updates is not None and metrics.is_file() and metrics.read_bytes().count(b"\n") > card.updates


def query_digest(query: str) -> str:
    return f"{wide(wording(query)):016x}"


def count_trained_on(retriever: Path, queries: Iterable[str]) -> int:
    """How many of the `queries` a retriever was trained on, or 0 if it has no record of them."""
    path = find_retriever(retriever)[0] / QUERIES
    if not path.is_file():
        return 0
    seen = set(re.findall(rb"[0-9a-f]{16}", path.read_bytes()))
    return sum(query_digest(query).encode() in seen for query in queries)
