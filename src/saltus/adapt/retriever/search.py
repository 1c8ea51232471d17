"""`saltus retriever index`, `search` and `eval`, with a trained retriever."""

import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from saltus.adapt.retriever.recipe import Use
from saltus.recipe.load import load_tables
from saltus.retrieval import beir, learned
from saltus.retrieval.encoder import Encoder
from saltus.retrieval.index import Hit
from saltus.retrieval.inverted import Inverted
from saltus.retrieval.saved import load_retriever
from saltus.retrieval.settings import find_retriever

log = logging.getLogger("saltus")

QUERIES_TOGETHER = 256


def build_index(retriever: Path, corpus: Path, out: Path, changes: Mapping[str, Any]) -> Inverted:
    texts, encoder = beir.read_corpus(corpus), _encoder(retriever, changes)
    learned.build(encoder, texts, out)
    return Inverted(out, encoder.identity)


def rank(
    retriever: Path,
    changes: Mapping[str, Any],
    queries: Mapping[str, str],
    k: int,
    *,
    index: Path | None,
    corpus: Mapping[str, str],
    fuse: bool,
) -> beir.Run:
    """Without an `index`, one of `corpus` is built and cached. With one, only `fuse` needs the corpus."""
    encoder = _encoder(retriever, changes)
    own = learned.Learned(encoder, index, corpus or None) if index else learned.cached(encoder, corpus)
    ranker, names = own.fused(corpus) if fuse else own, list(queries)
    run: dict[str, list[Hit]] = {}
    for first in range(0, len(names), QUERIES_TOGETHER):
        if first:
            log.info("Searched for %s of %s queries", f"{first:,}", f"{len(names):,}")
        batch = {name: queries[name] for name in names[first : first + QUERIES_TOGETHER]}
        own.expect(batch.values())
        run |= {name: ranker.search(text, k) for name, text in batch.items()}
    return run


def _encoder(retriever: Path, changes: Mapping[str, Any]) -> Encoder:
    use = load_tables(Use, None, {"encoder": find_retriever(retriever)[1].encoder.model_dump(), **changes})
    return load_retriever(retriever, use.encoder, use.engine)
