"""Helpers for any environment. Those in another Python use them too, so they need no other package."""

import hashlib
from pathlib import Path

from saltus.errors import SaltusError


def key_of(*parts: object) -> str:
    """A short state key."""
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:16]


def cut(output: str, most: int) -> str:
    """As much of an output as a model may see, with a word on the rest."""
    excess = len(output) - most
    return f"{output[:most]}\n[{excess} more characters were cut]" if excess > 0 else output


def unwritable_cache(folder: Path, error: OSError) -> SaltusError:
    return SaltusError(
        f"cannot write to the cache {folder} ({error.strerror or error}); "
        "make room there, or move it with env.cache or XDG_CACHE_HOME"
    )
