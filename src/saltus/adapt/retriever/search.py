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
from saltus.retrieval.inverted import InvertedIndex
from saltus.retrieval.saved import load_retriever
from saltus.retrieval.settings import find_retriever

log = logging.getLogger("saltus")

QUERY_BATCH_SIZE = 256


def build_index(retriever: Path, corpus: Path, out: Path, changes: Mapping[str, Any]) -> InvertedIndex:
    texts, encoder = beir.read_corpus(corpus), _encoder(retriever, changes)
    learned.build(encoder, texts, out)
    return InvertedIndex(out, encoder.identity)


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
    """The top `k` documents for each query.

    Without an `index`, one of `corpus` is built and cached. With one, only `fuse` needs the corpus.
    """
    encoder = _encoder(retriever, changes)
    searcher = learned.Learned(encoder, index, corpus or None) if index else learned.cached(encoder, corpus)
    ranker = searcher.fused(corpus) if fuse else searcher
    names = list(queries)
    run: dict[str, list[Hit]] = {}
    for start in range(0, len(names), QUERY_BATCH_SIZE):
        if start:
            log.info("Searched for %s of %s queries", f"{start:,}", f"{len(names):,}")
        batch = {name: queries[name] for name in names[start : start + QUERY_BATCH_SIZE]}
        searcher.prefetch(batch.values())
        run |= {name: ranker.search(text, k) for name, text in batch.items()}
    return run


def _encoder(retriever: Path, changes: Mapping[str, Any]) -> Encoder:
    use = load_tables(Use, None, {"encoder": find_retriever(retriever)[1].encoder.model_dump(), **changes})
    return load_retriever(retriever, use.encoder, use.engine)
