"""An inverted index on disk, with integer weights. A search reads only its own terms' postings."""

import json
import shutil
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy import sparse

from saltus import files
from saltus.errors import SaltusError, describe
from saltus.retrieval.index import Hit
from saltus.settings import Config, read_versioned

FORMAT = 1
MANIFEST = "index.json"
SCALE = 100
"""A weight is stored as the whole number nearest to this many times itself."""
BLOCK = 2048
"""Documents whose vectors are in memory together, and the most work that a crash can lose."""
MAPPED_BYTES = 2**20
"""A smaller array is read whole. A map holds its file open, and a run may have an index for each document."""
_ARRAYS = {"terms": np.int32, "offsets": np.int64, "documents": np.int32, "weights": np.uint16}
_FILES = {MANIFEST, "ids.json", *(f"{name}.npy" for name in _ARRAYS)}
_REMEDY = "delete it, and build the index again"


class Manifest(Config):
    format: int = FORMAT
    encoder: str
    corpus: str
    """Digests of the two."""
    documents: int
    postings: int
    heaviest: int


def write_index(
    path: Path, ids: Sequence[str], vectors: Callable[[slice], sparse.csr_array], encoder: str, corpus: str
) -> None:
    """`vectors` gives the weights of a run of `ids`. Those that an earlier try saved are not asked for."""
    _check_replaceable(path)
    saved = path.with_name(f".{path.name}.{encoder}.{corpus}.blocks")
    blocks = {first: saved / f"{first}.npz" for first in range(0, len(ids), BLOCK)}
    for first, file in blocks.items():
        if not file.exists():
            block = vectors(slice(first, first + BLOCK))
            block.data = np.rint(block.data * SCALE).astype(np.uint16)  # The log of a float32 is below 89.
            block.eliminate_zeros()
            with files.atomic(file) as scratch, scratch.open("wb") as handle:
                sparse.save_npz(handle, block, compressed=False)
    counts: Any = sum(
        np.bincount(block.indices, minlength=block.shape[1])
        for block in map(sparse.load_npz, blocks.values())
    )
    with files.atomic(path) as scratch:
        scratch.mkdir()
        total, free, heaviest = int(counts.sum()), counts.cumsum() - counts, 0
        # Writing to a map on a full disk raises no error: it kills the process.
        if shutil.disk_usage(scratch).free < (needed := 6 * total + 12 * len(counts)):
            raise SaltusError(f"{path} needs {needed / 1e6:,.1f} MB; free that much, and run this again")
        np.save(scratch / "terms.npy", np.flatnonzero(counts).astype(np.int32))
        np.save(scratch / "offsets.npy", np.append(free[counts > 0], total))
        documents = np.lib.format.open_memmap(scratch / "documents.npy", "w+", np.int32, (total,))
        weights = np.lib.format.open_memmap(scratch / "weights.npy", "w+", np.uint16, (total,))
        for first, file in blocks.items():
            block = sparse.load_npz(file).tocsc()
            sizes = np.diff(block.indptr)
            places = np.repeat(free - block.indptr[:-1], sizes) + np.arange(block.nnz)
            documents[places], weights[places] = block.indices + first, block.data
            free, heaviest = free + sizes, max(heaviest, int(block.data.max(initial=0)))
        del documents, weights  # Windows cannot move a mapped file.
        files.write_text(scratch / "ids.json", json.dumps(list(ids)))
        manifest = Manifest(
            encoder=encoder, corpus=corpus, documents=len(ids), postings=total, heaviest=heaviest
        )
        files.write_json(scratch / MANIFEST, manifest.model_dump())
    files.remove(saved)


def _check_replaceable(path: Path) -> None:
    """All that is at `path` will be deleted, and other programs too write an index.json."""
    held = {own.name for own in path.iterdir()} - {".DS_Store"} if path.is_dir() else set()
    if path.is_file() or held - _FILES or (held and not {MANIFEST} < held):
        stranger = min(held - _FILES or held, default="it is a file")
        raise SaltusError(f"{path} holds something other than an index ({stranger}); choose another --out")
    if path.resolve() == Path.cwd():
        raise SaltusError("an index cannot replace the current folder; choose another --out")


def read_manifest(path: Path) -> Manifest:
    if not (path / MANIFEST).is_file():
        raise SaltusError(f"there is no index at {path}; make one with `saltus retriever index`")
    return read_versioned(path / MANIFEST, Manifest, _REMEDY)


def _array(file: Path) -> NDArray[Any]:
    large = file.stat().st_size >= MAPPED_BYTES
    array = np.asarray(np.load(file, mmap_mode="r" if large else None, allow_pickle=False))
    if array.ndim != 1 or array.dtype != _ARRAYS[file.stem]:  # The check of bounds relies on the type.
        raise ValueError(f"{file.name} holds another kind of array")
    return array


class Inverted:
    """The index at `path`, which the encoder whose digest is `encoder` must have built."""

    def __init__(self, path: Path, encoder: str) -> None:
        self.path, self.manifest = path, read_manifest(path)
        if self.manifest.encoder != encoder:
            raise SaltusError(
                f"{path} was built by another encoder ({self.manifest.encoder}, not {encoder}); "
                f"give the retriever and the encoder settings that built it, or build it again"
            )
        try:
            self.ids: list[str] = json.loads((path / "ids.json").read_bytes())
            self.terms, self.offsets, self.documents, self.weights = (
                _array(path / f"{name}.npy") for name in _ARRAYS
            )
        except (OSError, ValueError, EOFError) as error:
            raise self._damaged(f"{describe(error):.200}") from None
        if (
            {len(self.documents), len(self.weights), *self.offsets[-1:]} != {self.manifest.postings}
            or len(self.offsets) != len(self.terms) + 1
            or (np.diff(self.offsets) <= 0).any()
            or not isinstance(self.ids, list)
            or not all(isinstance(name, str) for name in self.ids)
            or len(self.ids) != self.manifest.documents
        ):
            raise self._damaged("its files do not belong together")

    @property
    def size(self) -> int:
        """In bytes."""
        return sum(file.stat().st_size for file in self.path.iterdir())

    def top(self, query: sparse.csr_array, k: int, idf: bool = False) -> list[Hit]:
        """The exact best by dot product with one row of weights. Ties keep the order of the documents."""
        _, ours, theirs = np.intersect1d(self.terms, query.indices, assume_unique=True, return_indices=True)
        starts, stops, weights = self.offsets[ours], self.offsets[ours + 1], query.data[theirs]
        if idf:
            weights = weights * np.log((len(self.ids) + 1) / (stops - starts + 0.5))
        whole = np.rint(weights * SCALE).astype(np.int64)
        if not (used := whole > 0).any():
            return []
        scores = self._scores(list(map(slice, starts[used], stops[used])), whole[used])
        # The kth best of a sample is a bound that few documents pass, and costs less than a partition of all.
        sample = scores[::16]
        floor = np.partition(sample, -k)[-k] if k < len(sample) else 0
        passing = np.flatnonzero(scores >= max(floor, 1))
        best = passing[np.argsort(-scores[passing], kind="stable")[:k]]
        return [Hit(self.ids[at], int(scores[at]) / SCALE**2) for at in best]

    def _scores(self, lists: list[slice], query: NDArray[np.int64]) -> NDArray[np.int64]:
        kind = np.int32 if int(query.sum()) * self.manifest.heaviest < 2**31 else np.int64
        documents = np.concatenate([self.documents[own] for own in lists])
        if documents.view(np.uint32).max(initial=0) >= len(self.ids):  # SciPy would write out of bounds.
            raise self._damaged("it names a document that it does not have")
        weights = np.concatenate([self.weights[own] for own in lists], dtype=kind)
        ends = np.cumsum([0, *(len(self.documents[own]) for own in lists)])
        ends = ends.astype(np.int32) if ends[-1] < 2**31 else ends  # Or SciPy would widen `documents` too.
        return sparse.csc_array((weights, documents, ends), (len(self.ids), len(lists))) @ query.astype(kind)

    def _damaged(self, how: str) -> SaltusError:
        return SaltusError(f"{self.path} is damaged ({how}); {_REMEDY}")
