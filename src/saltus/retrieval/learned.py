"""Searching with a trained encoder."""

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
from saltus.retrieval.inverted import Inverted, write_index
from saltus.retrieval.lexical import BM25
from saltus.retrieval.saved import load_retriever
from saltus.retrieval.settings import find_retriever, trained_at

log = logging.getLogger("saltus")

QUIET_SECONDS = 10
"""Between two lines of progress."""
_loading = threading.Lock()


class Learned:
    """An `Index` on disk. If `texts` are given, they must be those that it was built from."""

    def __init__(self, encoder: Encoder, path: Path, texts: Mapping[str, str] | None = None) -> None:
        self.encoder, self.inverted = encoder, Inverted(path, encoder.identity)
        if texts is not None and self.inverted.manifest.corpus != digest_of(texts):
            raise SaltusError(
                f"{path} was built from another corpus; give that one, or build the index again"
            )
        self._expected: dict[str, sparse.csr_array] = {}

    def expect(self, queries: Iterable[str]) -> None:
        """Encode the next queries together, which is faster than one at a time."""
        vectors = self.encoder.queries(texts := list(queries))
        self._expected = {text: vectors[[at]] for at, text in enumerate(texts)}

    def search(self, query: str, k: int) -> list[Hit]:
        vector = self._expected[query] if query in self._expected else _vector(self.encoder, query)
        return self.inverted.top(vector, k, self.encoder.settings.idf)

    def fused(self, texts: Mapping[str, str]) -> Fused:
        return Fused(BM25(texts), self, self.encoder.settings.bm25_share)


@lru_cache(maxsize=1024)
def _vector(encoder: Encoder, query: str) -> sparse.csr_array:
    """The episodes of a group ask the same things."""
    return encoder.queries([query])


def build(encoder: Encoder, texts: Mapping[str, str], path: Path) -> None:
    passages, due = list(texts.values()), time.monotonic() + QUIET_SECONDS

    def tell(done: int) -> None:
        nonlocal due
        if time.monotonic() > due:
            due = time.monotonic() + QUIET_SECONDS
            log.info("Indexed %s of %s documents", f"{done:,}", f"{len(passages):,}")

    def vectors(block: slice) -> sparse.csr_array:
        return encoder.documents(passages[block], lambda done: tell(block.start + done))

    write_index(path, list(texts), vectors, encoder.identity, digest_of(texts))


def cached(encoder: Encoder, texts: Mapping[str, str]) -> Learned:
    """Built once for each encoder and content, whichever thread or process asks first."""
    path = files.cache_folder("indexes") / f"{encoder.identity}-{digest_of(texts)}"
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        with filelock.FileLock(path.with_name(f".{path.name}.lock")):
            if not path.exists():
                build(encoder, texts, path)
    return Learned(encoder, path)


def shared_encoder(retriever: Path) -> Encoder:
    """Loaded once in a process, unless it has been trained again."""
    folder = find_retriever(retriever)[0]
    with _loading:
        return _loaded(folder, trained_at(folder))


@lru_cache(maxsize=2)
def _loaded(folder: Path, changed: int) -> Encoder:
    log.info("Loading the retriever %s", folder)
    return load_retriever(folder)


def digest_of(table: Mapping[str, object]) -> str:
    digest = hashlib.sha256()
    for entry in table.items():
        digest.update(json.dumps(entry).encode())
    return digest.hexdigest()[:16]
