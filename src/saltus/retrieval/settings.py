"""What a retriever's folder and recipe say about encoding. docs/retriever.md describes each key."""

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
"""Digests of the queries that a retriever was trained on."""
IN_RUN = "retriever"
"""The folder inside a run that holds its result."""


class Encoding(Config):
    variant: Literal["plain", "echo", "bidirectional"] = "plain"
    margin: PositiveFloat | None = None
    """Pool log-probabilities plus this, in place of logits."""
    query_tokens: PositiveInt = 64
    document_tokens: PositiveInt = 256
    pieces: PositiveInt = 1
    """A longer document is indexed in up to this many pieces of `document_tokens`."""
    query_terms: PositiveInt | None = None
    document_terms: PositiveInt | None = None
    """Keep only so many of the heaviest. Training sees them all."""
    idf: bool = False
    """Weigh each term of a query by its rarity in the index."""
    bits: Literal[4, 8] | None = None
    bm25_share: Annotated[float, Field(gt=0, lt=1)] = 0.5
    """Of a fused score."""


class Compute(Config):
    """These change the cost, and the result only by rounding."""

    device: str = "auto"
    dtype: Literal["auto", "float32", "bfloat16"] = "auto"
    batch_tokens: PositiveInt | None = None
    checkpoint_activations: bool | None = None
    cache_gb: NonNegativeFloat = 2.0
    """Main memory, in training, for what the frozen layers make of each text."""


class Card(Config):
    """What makes a model or an adapter a retriever."""

    format: int = FORMAT
    encoder: Encoding
    frozen_layers: NonNegativeInt
    """The low layers that did not train. They stay causal in every variant."""
    updates: NonNegativeInt | None = None
    """How many its run had done."""


def trained_at(retriever: Path) -> int:
    """What is kept in memory is kept under this, so that training again is noticed."""
    return (find_retriever(retriever)[0] / CARD).stat().st_mtime_ns


def find_retriever(path: Path) -> tuple[Path, Card]:
    """From a retriever's folder, or from that of the run that made it."""
    for folder in (path, path / IN_RUN):
        if (folder / CARD).is_file():
            card = read_versioned(folder / CARD, Card, "train the retriever again")
            if folder != path and _has_gone_on(path, card):
                raise SaltusError(
                    f"{path} is not finished; finish it with --resume, or give its earlier result, {folder}"
                )
            return folder.resolve(), card
    raise SaltusError(f"{path} has no {CARD}; give the folder of a finished `saltus retriever train`")


def _has_gone_on(run: Path, card: Card) -> bool:
    metrics = run / "metrics.jsonl"
    return card.updates is not None and metrics.is_file() and metrics.read_bytes().count(b"\n") > card.updates


def query_digest(query: str) -> str:
    return f"{wide(wording(query)):016x}"


def count_trained_on(retriever: Path, queries: Iterable[str]) -> int:
    """How many of the `queries` it was trained on, if it has kept a record."""
    if not (path := find_retriever(retriever)[0] / QUERIES).is_file():
        return 0
    seen = set(re.findall(rb"[0-9a-f]{16}", path.read_bytes()))
    return sum(query_digest(query).encode() in seen for query in queries)
