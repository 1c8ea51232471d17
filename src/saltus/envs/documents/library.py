"""The user's documents: PDFs, folders of page images, and paged text."""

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
from saltus.envs.documents.cache import LOCK, digest_of, kept
from saltus.errors import SaltusError, unknown
from saltus.logs.containers.text import decoded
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
    """From a page's number and a size to a PNG file. Pages count from 1."""

    def index(self, retriever: Path | None = None, fuse: bool = False) -> Index:
        """Its ids are page numbers."""
        with LOCK:
            return _page_index(self.texts, retriever, fuse, retriever and trained_at(retriever))


@lru_cache(maxsize=2**14)
def _page_index(pages: tuple[str, ...], retriever: Path | None, fuse: bool, changed: object) -> Index:
    return index_of({str(number): text for number, text in enumerate(pages, 1)}, retriever, fuse)


class Library:
    """What one path holds. A document is read when it is first asked for."""

    def __init__(self, path: Path, cache: Path) -> None:
        if not path.exists():
            raise SaltusError(f"there is no file or folder {path}")
        self.path, self._cache = path, cache
        self._documents: dict[str, Document] = {}
        inside = _listed(path) if path.is_dir() else []
        self._has_many = any(each.is_dir() or each.suffix.lower() == ".pdf" for each in inside) or (
            bool(inside) and not _images(inside)
        )
        if not self._has_many:
            is_one = path.is_dir() or path.suffix.lower() in FILES
            self._documents = {path.name: self._read(path)} if is_one else self._read_rows(path)

    def __getitem__(self, name: str) -> Document:
        """A name may lack its file's ending, or have one that its folder lacks. A lone one needs no name."""
        spellings = [name, *(name + ending for ending in FILES), name.removesuffix(".pdf")]
        spellings += [normalize(form, each) for form in ("NFC", "NFD") for each in spellings]  # Accents.
        if not name:
            if self._has_many and len(inside := _listed(self.path)) == 1:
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
        known = [each.name for each in _listed(self.path)] if self._has_many else self._documents
        raise SaltusError(f"{unknown('document', name, known)!s:.300} (in {self.path})")

    def _read(self, path: Path) -> Document:
        if path.is_dir():
            return self._read_images(path)
        if path.suffix.lower() == ".txt":
            pages = _text_of(path).split("\f")
            if len(pages) > 1 and not pages[-1].strip():  # As from pdftotext, which ends each page with one.
                pages.pop()
            return self._of_texts(str(path), pages)
        folder = self._cache / digest_of(path)
        texts = json.loads(kept(folder / "texts.json", lambda: json.dumps(pdf.extract(path)).encode()))

        def picture(number: int, size: int) -> bytes:
            return kept(folder / f"{number}-{size}.png", partial(pdf.render, path, number, size))

        return Document(str(path), tuple(map(str.strip, texts)), picture)

    def _read_images(self, folder: Path) -> Document:
        if not (files := _images(_listed(folder))):
            raise SaltusError(f"{folder} has no page images; they end in {', '.join(IMAGES)}")
        for one, other in pairwise(files):
            if one.stem == other.stem:
                raise SaltusError(f"{one} and {other.name} seem to be the same page; take one out")
        beside = [file.with_suffix(".txt") for file in files]

        def picture(number: int, size: int) -> bytes:
            file = files[number - 1]
            return kept(self._cache / f"{digest_of(file)}-{size}.png", partial(pictures.scanned, file, size))

        return Document(
            str(folder), tuple(_text_of(f).strip() if f.exists() else "" for f in beside), picture
        )

    def _read_rows(self, path: Path) -> dict[str, Document]:
        def read(row: Mapping[str, Any]) -> dict[str, Any]:
            row = with_metadata(row)
            name, number = text_field(row, "document", "doc_id"), text_field(row, "page", "page_number")
            name = normalize("NFC", name.strip())
            return {"name": name, "page": whole_number(number), "text": text_field(row, "text", "contents")}

        found: dict[str, dict[int, str]] = defaultdict(dict)
        for place, _, row in read_rows(path, read):
            if row["page"] < 1:
                raise SaltusError(f"{place} has page {row['page']}; number the pages from 1")
            if row["page"] in found[row["name"]]:
                raise SaltusError(f"{place} repeats page {row['page']} of {row['name']!r}; join the two")
            found[row["name"]][row["page"]] = row["text"]
        if not found:
            raise SaltusError(f"{path} has no pages")
        for name, pages in found.items():
            if gap := min(set(range(1, len(pages) + 1)) - pages.keys(), default=None):
                raise SaltusError(f"{path} lacks page {gap} of {name!r}; add it, even if its text is empty")
        return {
            name: self._of_texts(f"{name!r} in {path}", (text for _, text in sorted(pages.items())))
            for name, pages in found.items()
        }

    def _of_texts(self, name: str, pages: Iterable[str]) -> Document:
        texts = tuple(map(str.strip, pages))

        def picture(number: int, size: int) -> bytes:
            digest = hashlib.sha256((text := texts[number - 1]).encode(errors="replace")).hexdigest()
            return kept(self._cache / f"{digest}-{size}.png", partial(pictures.drawn, text, size))

        return Document(name, texts, picture)


_libraries: dict[tuple[Path, Path], Library] = {}


def library_at(path: Path, cache: Path, afresh: bool = False) -> Library:
    """One for all the episodes of a process."""
    with LOCK:
        if afresh or (path, cache) not in _libraries:
            _libraries[path, cache] = Library(path, cache)
        return _libraries[path, cache]


def with_metadata(row: Mapping[str, Any]) -> Mapping[str, Any]:
    """BEIR keeps in `metadata` whatever it has no field for."""
    stated = {key: value for key, value in row.items() if value is not None}
    return {**row["metadata"], **stated} if isinstance(row.get("metadata"), Mapping) else stated


def whole_number(value: object) -> int:
    if not (found := re.fullmatch(r"(-?\d{1,9})(\.0*)?", str(value).strip())):
        raise ValueError(f"a page is a whole number, not {value!r:.60}")
    return int(found[1])


def _listed(folder: Path) -> list[Path]:
    """In natural order, with page 2 before page 10."""

    def key(path: Path) -> list[Any]:
        parts = re.split(r"(\d+)", path.stem.lower())
        return [int(part) if at % 2 else part for at, part in enumerate(parts)]

    return sorted(sorted(folder.glob("[!.]*")), key=key)


def _images(paths: Iterable[Path]) -> list[Path]:
    return [path for path in paths if path.suffix.lower() in IMAGES]


def _text_of(path: Path) -> str:
    return "".join(decoded([path.read_bytes()], str(path)))
