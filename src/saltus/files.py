"""Writing so that a crash leaves the old version or the new one, never half of either."""

import errno
import json
import os
import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

PARTIAL = ".partial"


@contextmanager
def atomic(path: Path) -> Iterator[Path]:
    """Yield a scratch path, and move the file or folder made there to `path` if the block ends well."""
    scratch = path.with_name(f".{path.name}.{os.getpid()}{PARTIAL}")
    path.parent.mkdir(parents=True, exist_ok=True)
    try:
        yield scratch
        for file in scratch.rglob("*") if scratch.is_dir() else [scratch]:
            if file.is_file():
                with file.open("rb+") as handle:
                    os.fsync(handle.fileno())
        if scratch.is_dir():
            remove(path)
        scratch.replace(path)
    except OSError as error:
        if error.errno and (error.filename is None or scratch.name in str(error.filename)):
            raise OSError(error.errno, error.strerror, str(path)) from error  # Not the scratch path.
        raise
    finally:
        _delete(scratch)


def cache_folder(name: str) -> Path:
    """Where to keep what can be made again."""
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "saltus", name)


def write_text(path: Path, text: str) -> None:
    with atomic(path) as scratch:
        scratch.write_text(text, encoding="utf-8", newline="")


def write_json(path: Path, value: Any) -> None:
    write_text(path, json.dumps(value, indent=2, allow_nan=False) + "\n")


def remove(path: Path) -> None:
    """Delete a file or folder. It is renamed first, so that no half-deleted folder bears its name."""
    if path.exists():
        _delete(path.replace(path.with_name(f".{path.name}.old{PARTIAL}")))


def remove_partials(folder: Path) -> None:
    """Delete what a killed process left half written below `folder`."""
    for path in list(folder.rglob(f".*{PARTIAL}")):
        _delete(path)


def _delete(path: Path) -> None:
    if path.is_dir():
        shutil.rmtree(path)
    elif os.path.lexists(path):  # On a read-only disk, even deleting what is not there fails.
        path.unlink(missing_ok=True)


@contextmanager
def os_errors(folder: Path) -> Iterator[None]:
    """On a full disk, safetensors raises an error of its own, and tokenizers a bare `Exception`."""
    try:
        yield
    except Exception as error:
        if type(error).__name__ in ("SafetensorError", "Exception"):
            code = int(found[1]) if (found := re.search(r"\(os error (\d+)\)", str(error))) else errno.EIO
            raise OSError(code, os.strerror(code) if found else str(error), str(folder)) from error
        raise
