"""Slow work on documents: done by one thread at a time, kept on disk, and with a word on its progress."""

import hashlib
import json
import logging
import threading
import time
from collections.abc import Callable, Collection, Iterator
from contextlib import suppress
from pathlib import Path
from typing import TypeVar

from saltus.envs.common import unwritable_cache
from saltus.files import atomic

T = TypeVar("T")
log = logging.getLogger("saltus")

LOCK = threading.RLock()
"""PDFium breaks if two threads call it, even on different files. It also keeps episodes from redoing work."""
QUIET_SECONDS = 3.0
PNG_END = b"IEND\xaeB`\x82"


def digest_of(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def kept(file: Path, make: Callable[[], bytes]) -> bytes:
    """What a JSON or PNG file holds, made now if it is missing or cut short. Two processes may both do so."""
    if data := _whole(file):
        return data
    with LOCK:
        if not (data := _whole(file)):
            data = make()
            try:
                with atomic(file) as scratch:
                    scratch.write_bytes(data)
            except OSError as error:
                raise unwritable_cache(file.parent, error) from None
    return data


def _whole(file: Path) -> bytes | None:
    with suppress(OSError, ValueError):
        data = file.read_bytes()
        if data.endswith(PNG_END) if file.suffix == ".png" else isinstance(json.loads(data), list):
            return data
    return None


def progress(items: Collection[T], doing: str) -> Iterator[T]:
    said = time.monotonic()
    for done, item in enumerate(items, 1):
        yield item
        if time.monotonic() - said >= QUIET_SECONDS:
            log.info("%s: %d of %d", doing, done, len(items))
            said = time.monotonic()
