"""Loads the user's documents: PDFs, folders of page images, and paged text."""

import hashlib
import json
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from functools import lru_cache, partial
from itertools import pairwise
from pathlib import Path
from typing import Any
from unicodedata import normalize

from saltus.envs.documents import pdf, pictures
from saltus.envs.documents.cache import LOCK, cached, digest_of
from saltus.errors import SaltusError, unknown
from saltus.logs.containers.text import read_text
from saltus.logs.datafiles import read_rows, text_field
from saltus.retrieval.choosing import index_of
from saltus.retrieval.index import Index
from saltus.retrieval.settings import trained_at

IMAGES = (".png", ".jpg", ".jpeg", ".webp", ".bmp", ".tif", ".tiff")
FILES = (".pdf", ".txt")


@dataclass(frozen=True)
class Document:
    name: str
    texts: tuple[str, ...]
    picture: Callable[[int, int], bytes]
    """This function renders a page, by number and size, as a PNG file. Pages count from 1."""

    def index(self, retriever: Path | None = None, fuse: bool = False) -> Index:
        """Return a search index over the pages, whose ids are page numbers."""
        with LOCK:
            return _page_index(self.texts, retriever, fuse, retriever and trained_at(retriever))


@lru_cache(maxsize=2**14)
def _page_index(pages: tuple[str, ...], retriever: Path | None, fuse: bool, changed: object) -> Index:
    return index_of({str(number): text for number, text in enumerate(pages, 1)}, retriever, fuse)


class Library:
    """The documents at one path. Each is read when it is first asked for."""

    def __init__(self, path: Path, cache: Path) -> None:
        if not path.exists():
            raise SaltusError(f"there is no file or folder {path}")
        self.path, self._cache = path, cache
        self._documents: dict[str, Document] = {}
        inside = _listed(path) if path.is_dir() else []
        self._has_many = any(entry.is_dir() or entry.suffix.lower() == ".pdf" for entry in inside) or (
            bool(inside) and not _images(inside)
        )
        if not self._has_many:
            is_one = path.is_dir() or path.suffix.lower() in FILES
            self._documents = {path.name: self._read(path)} if is_one else self._read_rows(path)

    def __getitem__(self, name: str) -> Document:
        """Look up a document, with or without its file's suffix. A lone document needs no name."""
        spellings = [name, *(name + ending for ending in FILES), name.removesuffix(".pdf")]
        spellings += [normalize(form, text) for form in ("NFC", "NFD") for text in spellings]  # Accents.
        if not name:
            inside = _listed(self.path) if self._has_many else []
            if len(inside) == 1:
                return self[inside[0].name]
            if self._has_many or len(self._documents) > 1:
                raise SaltusError(f"{self.path} may hold several documents; name one")
            return next(iter(self._documents.values()))
        may_open = self._has_many and not Path(name).is_absolute() and ".." not in Path(name).parts
        with LOCK:
            for spelt in spellings:
                if spelt not in self._documents and may_open and (self.path / spelt).exists():
                    self._documents[spelt] = self._read(self.path / spelt)
                if spelt in self._documents:
                    return self._documents[spelt]
        known = [entry.name for entry in _listed(self.path)] if self._has_many else self._documents
        raise SaltusError(f"{unknown('document', name, known)!s:.300} (in {self.path})")

    def _read(self, path: Path) -> Document:
        if path.is_dir():
            return self._read_images(path)
        if path.suffix.lower() == ".txt":
            pages = read_text(path).split("\f")
            if len(pages) > 1 and not pages[-1].strip():  # As from pdftotext, which ends each page with one.
                pages.pop()
            return self._of_texts(str(path), pages)
        folder = self._cache / digest_of(path)
        texts = json.loads(cached(folder / "texts.json", lambda: json.dumps(pdf.extract(path)).encode()))

        def picture(number: int, size: int) -> bytes:
            return cached(folder / f"{number}-{size}.png", partial(pdf.render, path, number, size))

        return Document(str(path), tuple(map(str.strip, texts)), picture)

    def _read_images(self, folder: Path) -> Document:
        if not (files := _images(_listed(folder))):
            raise SaltusError(f"{folder} has no page images; they end in {', '.join(IMAGES)}")
        for file, following in pairwise(files):
            if file.stem == following.stem:
                raise SaltusError(f"{file} and {following.name} seem to be the same page; take one out")
        text_files = [file.with_suffix(".txt") for file in files]

        def picture(number: int, size: int) -> bytes:
            file = files[number - 1]
            return cached(
                self._cache / f"{digest_of(file)}-{size}.png", partial(pictures.render_scan, file, size)
            )

        return Document(
            str(folder), tuple(read_text(f).strip() if f.exists() else "" for f in text_files), picture
        )

    def _read_rows(self, path: Path) -> dict[str, Document]:
        def read(row: Mapping[str, Any]) -> dict[str, Any]:
            row = with_metadata(row)
            name, number = text_field(row, "document", "doc_id"), text_field(row, "page", "page_number")
            name = normalize("NFC", name.strip())
            return {"name": name, "page": whole_number(number), "text": text_field(row, "text", "contents")}

        documents: dict[str, dict[int, str]] = defaultdict(dict)
        for place, _, row in read_rows(path, read):
            if row["page"] < 1:
                raise SaltusError(f"{place} has page {row['page']}; number the pages from 1")
            if row["page"] in documents[row["name"]]:
                raise SaltusError(f"{place} repeats page {row['page']} of {row['name']!r}; join the two")
            documents[row["name"]][row["page"]] = row["text"]
        if not documents:
            raise SaltusError(f"{path} has no pages")
        for name, pages in documents.items():
            if gap := min(set(range(1, len(pages) + 1)) - pages.keys(), default=None):
                raise SaltusError(f"{path} lacks page {gap} of {name!r}; add it, even if its text is empty")
        return {
            name: self._of_texts(f"{name!r} in {path}", (text for _, text in sorted(pages.items())))
            for name, pages in documents.items()
        }

    def _of_texts(self, name: str, pages: Iterable[str]) -> Document:
        texts = tuple(map(str.strip, pages))

        def picture(number: int, size: int) -> bytes:
            text = texts[number - 1]
            digest = hashlib.sha256(text.encode(errors="replace")).hexdigest()
            return cached(self._cache / f"{digest}-{size}.png", partial(pictures.render_text, text, size))

        return Document(name, texts, picture)


_libraries: dict[tuple[Path, Path], Library] = {}


def library_at(path: Path, cache: Path, afresh: bool = False) -> Library:
    """Return the `Library` that all episodes of this process share."""
    with LOCK:
        if afresh or (path, cache) not in _libraries:
            _libraries[path, cache] = Library(path, cache)
        return _libraries[path, cache]


def with_metadata(row: Mapping[str, Any]) -> Mapping[str, Any]:
    """Merge a row with its `metadata`, where BEIR keeps whatever it has no field for."""
    stated = {key: value for key, value in row.items() if value is not None}
    return {**row["metadata"], **stated} if isinstance(row.get("metadata"), Mapping) else stated


def whole_number(value: object) -> int:
    if not (match := re.fullmatch(r"(-?\d{1,9})(\.0*)?", str(value).strip())):
        raise ValueError(f"a page is a whole number, not {value!r:.60}")
    return int(match[1])


def _listed(folder: Path) -> list[Path]:
    """List a folder in natural order, with page 2 before page 10."""

    def key(path: Path) -> list[Any]:
        parts = re.split(r"(\d+)", path.stem.lower())
        return [int(part) if i % 2 else part for i, part in enumerate(parts)]

    return sorted(sorted(folder.glob("[!.]*")), key=key)


def _images(paths: Iterable[Path]) -> list[Path]:
    return [path for path in paths if path.suffix.lower() in IMAGES]
