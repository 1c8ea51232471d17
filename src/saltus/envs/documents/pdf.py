"""Extracts the text and renders the pages of a PDF, through PDFium."""

import atexit
import threading
from collections.abc import Iterator
from contextlib import closing, contextmanager
from functools import cache
from pathlib import Path
from typing import Any

from saltus.envs.documents.cache import LOCK, progress
from saltus.envs.documents.pictures import as_png
from saltus.errors import SaltusError
from saltus.extras import require

# PDFium joins a word that a line break had split, and leaves a mark where the hyphen was.
_NOISE = str.maketrans("", "", "\r\x02\ufffe")
_exiting = threading.Event()


def extract(path: Path) -> list[str]:
    texts = []
    with _opened(path) as pdf:
        for i in progress(range(len(pdf)), f"Reading the pages of {path.name}"):
            if _exiting.is_set():
                raise SystemExit
            with closing(pdf[i]) as page:
                texts.append(page.get_textpage().get_text_bounded().translate(_NOISE))
    return texts


def render(path: Path, number: int, size: int) -> bytes:
    with _opened(path) as pdf:
        pdf.init_forms()  # Or what is filled in would not be drawn.
        page = pdf[number - 1]
        with closing(page.render(scale=size / max(page.get_size()))) as bitmap:
            return as_png(bitmap.to_pil(), size)


@cache
def _guard_exit() -> None:
    """After Ctrl-C a thread may still be reading, and pypdfium2's own, later, handlers would crash it."""
    atexit.register(LOCK.acquire)
    atexit.register(_exiting.set)


@contextmanager
def _opened(path: Path) -> Iterator[Any]:
    """Open a PDF and close it under the lock, since the garbage collector would close it on any thread."""
    require("pdf", "pypdfium2")
    with LOCK:
        import pypdfium2

        try:
            with closing(pypdfium2.PdfDocument(path)) as pdf:
                _guard_exit()
                yield pdf
        except pypdfium2.PdfiumError as error:
            if error.err_code in (pypdfium2.raw.FPDF_ERR_PASSWORD, pypdfium2.raw.FPDF_ERR_SECURITY):
                raise SaltusError(f"{path} is encrypted; save a copy of it without a password") from None
            raise SaltusError(f"{path} is damaged or is no PDF ({error}); get or export it again") from None
