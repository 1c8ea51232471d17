"""Choosing the index that an environment searches: BM25, a trained retriever, or both."""

from collections.abc import Mapping
from pathlib import Path

from saltus.errors import SaltusError
from saltus.retrieval.index import Index
from saltus.retrieval.lexical import BM25
from saltus.retrieval.settings import find_retriever


def index_of(texts: Mapping[str, str], retriever: Path | None = None, fuse: bool = False) -> Index:
    """BM25 over texts by their ids; or a trained `retriever`'s index of them; or, with `fuse`, both.

    Any thread may call this, and search the result. The encoder is loaded once in a process, and its index is
    kept on disk under the encoder's and the texts' digests.
    """
    check_choice(retriever, fuse)
    if retriever is None or not texts:
        return BM25(texts)
    from saltus.retrieval import learned  # Only this needs torch.

    index = learned.cached(learned.shared_encoder(retriever), texts)
    return index.fused(texts) if fuse else index


def check_choice(retriever: Path | None, fuse: bool) -> None:
    """Refuse the arguments that `index_of` would refuse, without loading a model."""
    if retriever is not None:
        find_retriever(retriever)
    elif fuse:
        raise SaltusError("fuse joins BM25 with a trained retriever; name one, or leave fuse out")
