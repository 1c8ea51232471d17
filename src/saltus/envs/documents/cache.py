"""Slow work on documents: done by one thread at a time, kept on disk, and with a word on its progress."""

import hashlib
import logging
import threading
import time
from collections.abc import Callable, Collection, Iterator
from pathlib import Path
from typing import TypeVar

from saltus.files import atomic

T = TypeVar("T")
log = logging.getLogger("saltus")

LOCK = threading.RLock()
"""PDFium breaks if two threads call it, even on different files. It also keeps episodes from redoing work."""
QUIET_SECONDS = 3.0


def digest_of(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def kept(file: Path, make: Callable[[], bytes]) -> bytes:
    """What `file` holds, made now if it is missing. Two processes may both make it, to no harm."""
    if not file.exists():
        with LOCK:
            if not file.exists():
                data = make()
                with atomic(file) as scratch:
                    scratch.write_bytes(data)
    return file.read_bytes()


def progress(items: Collection[T], doing: str) -> Iterator[T]:
    said = time.monotonic()
    for done, item in enumerate(items, 1):
        yield item
        if time.monotonic() - said >= QUIET_SECONDS:
            log.info("%s: %d of %d", doing, done, len(items))
            said = time.monotonic()
