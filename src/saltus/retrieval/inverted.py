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
"""A weight w is stored as the integer round(SCALE * w)."""
BLOCK = 2048
"""How many documents' vectors are in memory together, which is also the most work that a crash loses."""
MAPPED_BYTES = 2**20
"""Smaller arrays are not memory-mapped: a map holds its file open, and a run may have many indexes."""
_ARRAYS = {"terms": np.int32, "offsets": np.int64, "documents": np.int32, "weights": np.uint16}
_FILES = {MANIFEST, "ids.json", *(f"{name}.npy" for name in _ARRAYS)}
_REMEDY = "delete it, and build the index again"


class Manifest(Config):
    format: int = FORMAT
    encoder: str
    corpus: str
    """`encoder` and `corpus` are the digests of what the index was built from."""
    documents: int
    postings: int
    heaviest: int
    """The greatest stored weight."""


def write_index(
    path: Path, ids: Sequence[str], vectors: Callable[[slice], sparse.csr_array], encoder: str, corpus: str
) -> None:
    """Write an index of `ids`. `vectors` returns the weights of a slice of them.

    Blocks that an interrupted call saved are not computed again.
    """
    _check_replaceable(path)
    block_folder = path.with_name(f".{path.name}.{encoder}.{corpus}.blocks")
    blocks = {start: block_folder / f"{start}.npz" for start in range(0, len(ids), BLOCK)}
    for start, file in blocks.items():
        if not file.exists():
            block = vectors(slice(start, start + BLOCK))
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
        total, next_slot, max_weight = int(counts.sum()), counts.cumsum() - counts, 0
        # Writing to a map on a full disk raises no error: it kills the process.
        needed = 6 * total + 12 * len(counts)
        if shutil.disk_usage(scratch).free < needed:
            raise SaltusError(f"{path} needs {needed / 1e6:,.1f} MB; free that much, and run this again")
        np.save(scratch / "terms.npy", np.flatnonzero(counts).astype(np.int32))
        np.save(scratch / "offsets.npy", np.append(next_slot[counts > 0], total))
        documents = np.lib.format.open_memmap(scratch / "documents.npy", "w+", np.int32, (total,))
        weights = np.lib.format.open_memmap(scratch / "weights.npy", "w+", np.uint16, (total,))
        for start, file in blocks.items():
            block = sparse.load_npz(file).tocsc()
            sizes = np.diff(block.indptr)
            slots = np.repeat(next_slot - block.indptr[:-1], sizes) + np.arange(block.nnz)
            documents[slots], weights[slots] = block.indices + start, block.data
            next_slot, max_weight = next_slot + sizes, max(max_weight, int(block.data.max(initial=0)))
        del documents, weights  # Windows cannot move a mapped file.
        files.write_text(scratch / "ids.json", json.dumps(list(ids)))
        manifest = Manifest(
            encoder=encoder, corpus=corpus, documents=len(ids), postings=total, heaviest=max_weight
        )
        files.write_json(scratch / MANIFEST, manifest.model_dump())
    files.remove(block_folder)


def _check_replaceable(path: Path) -> None:
    """Refuse a `path` that holds anything but an index, since all of it will be deleted.

    An index.json alone proves nothing, as other programs write one too.
    """
    names = {child.name for child in path.iterdir()} - {".DS_Store"} if path.is_dir() else set()
    if path.is_file() or names - _FILES or (names and not {MANIFEST} < names):
        foreign = min(names - _FILES or names, default="it is a file")
        raise SaltusError(f"{path} holds something other than an index ({foreign}); choose another --out")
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


class InvertedIndex:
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
        """The size on disk, in bytes."""
        return sum(file.stat().st_size for file in self.path.iterdir())

    def top(self, query: sparse.csr_array, k: int, idf: bool = False) -> list[Hit]:
        """The exact top `k` by dot product with a query's vector. Ties keep the order of the documents."""
        _, in_index, in_query = np.intersect1d(
            self.terms, query.indices, assume_unique=True, return_indices=True
        )
        starts, stops, weights = self.offsets[in_index], self.offsets[in_index + 1], query.data[in_query]
        if idf:
            weights = weights * np.log((len(self.ids) + 1) / (stops - starts + 0.5))
        quantised = np.rint(weights * SCALE).astype(np.int64)
        used = quantised > 0
        if not used.any():
            return []
        scores = self._scores(list(map(slice, starts[used], stops[used])), quantised[used])
        # The kth best of a sample is a bound that few documents pass, and costs less than a partition of all.
        sample = scores[::16]
        threshold = np.partition(sample, -k)[-k] if k < len(sample) else 0
        passing = np.flatnonzero(scores >= max(threshold, 1))
        best = passing[np.argsort(-scores[passing], kind="stable")[:k]]
        return [Hit(self.ids[i], int(scores[i]) / SCALE**2) for i in best]

    def _scores(self, postings: list[slice], query: NDArray[np.int64]) -> NDArray[np.int64]:
        dtype = np.int32 if int(query.sum()) * self.manifest.heaviest < 2**31 else np.int64
        documents = np.concatenate([self.documents[span] for span in postings])
        if documents.view(np.uint32).max(initial=0) >= len(self.ids):  # SciPy would write out of bounds.
            raise self._damaged("it names a document that it does not have")
        weights = np.concatenate([self.weights[span] for span in postings], dtype=dtype)
        ends = np.cumsum([0, *(len(self.documents[span]) for span in postings)])
        ends = ends.astype(np.int32) if ends[-1] < 2**31 else ends  # Or SciPy would widen `documents` too.
        return sparse.csc_array((weights, documents, ends), (len(self.ids), len(postings))) @ query.astype(
            dtype
        )

    def _damaged(self, how: str) -> SaltusError:
        return SaltusError(f"{self.path} is damaged ({how}); {_REMEDY}")
