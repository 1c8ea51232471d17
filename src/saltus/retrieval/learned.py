"""Building, caching and searching the index of a trained encoder."""

import hashlib
import json
import logging
import threading
import time
from collections.abc import Iterable, Mapping
from functools import lru_cache
from pathlib import Path

import filelock
from scipy import sparse

from saltus import files
from saltus.errors import SaltusError
from saltus.retrieval.encoder import Encoder
from saltus.retrieval.index import Fused, Hit
from saltus.retrieval.inverted import InvertedIndex, write_index
from saltus.retrieval.lexical import BM25
from saltus.retrieval.saved import load_retriever
from saltus.retrieval.settings import find_retriever, trained_at

log = logging.getLogger("saltus")

LOG_INTERVAL = 10
"""The least number of seconds between two lines of progress."""
_loading = threading.Lock()


class Learned:
    """A learned sparse `Index` on disk. If `texts` are given, they must be those that it was built from."""

    def __init__(self, encoder: Encoder, path: Path, texts: Mapping[str, str] | None = None) -> None:
        self.encoder, self.inverted = encoder, InvertedIndex(path, encoder.identity)
        if texts is not None and self.inverted.manifest.corpus != digest_of(texts):
            raise SaltusError(
                f"{path} was built from another corpus; give that one, or build the index again"
            )
        self._prefetched: dict[str, sparse.csr_array] = {}

    def prefetch(self, queries: Iterable[str]) -> None:
        """Encode the next queries together, which is faster than one at a time."""
        texts = list(queries)
        vectors = self.encoder.queries(texts)
        self._prefetched = {text: vectors[[i]] for i, text in enumerate(texts)}

    def search(self, query: str, k: int) -> list[Hit]:
        vector = self._prefetched[query] if query in self._prefetched else _encode_query(self.encoder, query)
        return self.inverted.top(vector, k, self.encoder.settings.idf)

    def fused(self, texts: Mapping[str, str]) -> Fused:
        return Fused(BM25(texts), self, self.encoder.settings.bm25_share)


@lru_cache(maxsize=1024)
def _encode_query(encoder: Encoder, query: str) -> sparse.csr_array:
    """A query's vector. It is cached, because the episodes of a group repeat their queries."""
    return encoder.queries([query])


def build(encoder: Encoder, texts: Mapping[str, str], path: Path) -> None:
    """Encode `texts`, and write their index to `path`."""
    passages, due = list(texts.values()), time.monotonic() + LOG_INTERVAL

    def log_progress(done: int) -> None:
        nonlocal due
        if time.monotonic() > due:
            due = time.monotonic() + LOG_INTERVAL
            log.info("Indexed %s of %s documents", f"{done:,}", f"{len(passages):,}")

    def vectors(block: slice) -> sparse.csr_array:
        return encoder.documents(passages[block], lambda done: log_progress(block.start + done))

    write_index(path, list(texts), vectors, encoder.identity, digest_of(texts))


def cached(encoder: Encoder, texts: Mapping[str, str]) -> Learned:
    """The index of `texts`, built once for each encoder and corpus by whichever process asks first."""
    path = files.cache_folder("indexes") / f"{encoder.identity}-{digest_of(texts)}"
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        with filelock.FileLock(path.with_name(f".{path.name}.lock")):
            if not path.exists():
                build(encoder, texts, path)
    return Learned(encoder, path)


def shared_encoder(retriever: Path) -> Encoder:
    """A retriever's encoder, loaded once in a process unless it has been retrained."""
    folder = find_retriever(retriever)[0]
    with _loading:
        return _loaded(folder, trained_at(folder))


@lru_cache(maxsize=2)
def _loaded(folder: Path, saved_at: int) -> Encoder:
    log.info("Loading the retriever %s", folder)
    return load_retriever(folder)


def digest_of(table: Mapping[str, object]) -> str:
    digest = hashlib.sha256()
    for entry in table.items():
        digest.update(json.dumps(entry).encode())
    return digest.hexdigest()[:16]
