"""Helpers for any environment. They use only the standard library, so that another Python can import them."""

import hashlib
from pathlib import Path

from saltus.errors import SaltusError


def key_of(*parts: object) -> str:
    """Hash the repr of `parts` into a short state key."""
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:16]


def cut(output: str, limit: int) -> str:
    """Truncate an output for the model, and say how many characters were cut."""
    excess = len(output) - limit
    return f"{output[:limit]}\n[{excess} more characters were cut]" if excess > 0 else output


def unwritable_cache(folder: Path, error: OSError) -> SaltusError:
    return SaltusError(
        f"cannot write to the cache {folder} ({error.strerror or error}); "
        "make room there, or move it with env.cache or XDG_CACHE_HOME"
    )
