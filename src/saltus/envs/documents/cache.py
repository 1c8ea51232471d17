"""A disk cache, a lock and a progress log for slow work on documents."""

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
"""PDFium is not thread-safe, even across files. This lock also keeps episodes from redoing work."""
QUIET_SECONDS = 3.0
PNG_END = b"IEND\xaeB`\x82"


def digest_of(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def cached(file: Path, make: Callable[[], bytes]) -> bytes:
    """Read a cached JSON or PNG file, making it if it is missing or truncated. Races are harmless."""
    if data := _read_if_complete(file):
        return data
    with LOCK:
        if not (data := _read_if_complete(file)):
            data = make()
            try:
                with atomic(file) as scratch:
                    scratch.write_bytes(data)
            except OSError as error:
                raise unwritable_cache(file.parent, error) from None
    return data


def _read_if_complete(file: Path) -> bytes | None:
    with suppress(OSError, ValueError):
        data = file.read_bytes()
        if data.endswith(PNG_END) if file.suffix == ".png" else isinstance(json.loads(data), list):
            return data
    return None


def progress(items: Collection[T], label: str) -> Iterator[T]:
    last_logged = time.monotonic()
    for done, item in enumerate(items, 1):
        yield item
        if time.monotonic() - last_logged >= QUIET_SECONDS:
            log.info("%s: %d of %d", label, done, len(items))
            last_logged = time.monotonic()
