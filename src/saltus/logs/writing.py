"""Writing episodes as strict JSON, all of a file or none of it."""

import json
import math
import os
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import IO, Any

from saltus.errors import SaltusError
from saltus.files import atomic
from saltus.logs.encoding import Row
from saltus.logs.images import stored_once


def write_rows(path: Path, rows: Iterable[Row], images: Path | None = None) -> None:
    """`images` is a folder that the logs of a run share."""
    if path.exists() and not path.is_file():
        raise SaltusError(f"cannot write episodes to {path}, which is not a plain file; name a file")
    with atomic(path.resolve()) as scratch, scratch.open("w", encoding="utf-8", newline="\n") as file:
        file.writelines(map(as_line, stored_once(rows, images)))


def as_line(row: Row) -> str:
    # Escaping all but ASCII also carries lone surrogates, which UTF-8 cannot.
    try:
        try:
            return json.dumps(row, allow_nan=False, separators=(",", ":")) + "\n"
        except (TypeError, ValueError):  # Rare, so most rows are spared the walk.
            return json.dumps(_plain(row), allow_nan=False, separators=(",", ":")) + "\n"
    except (TypeError, ValueError, RecursionError) as error:
        raise SaltusError(
            f"cannot write an episode of task {row['task_id']!r}: {error}; keep metadata to JSON values"
        ) from None


def _plain(value: Any) -> Any:
    """`value` with NumPy's types as Python's, and the numbers that JSON lacks as text."""
    if hasattr(value, "tolist"):
        value = value.tolist()
    if isinstance(value, Mapping):
        return {key: _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    return json.dumps(value) if isinstance(value, float) and not math.isfinite(value) else value


def _is_log(file: IO[bytes]) -> bool:
    with suppress(ValueError, TypeError, RecursionError):
        return "steps" in (first := json.loads(file.readline())) and "task_id" in first
    return False


def check_replaceable(
    path: Path, kind: str = "a log of episodes", is_one: Callable[[IO[bytes]], bool] = _is_log
) -> None:
    """Before the work: a command's output may replace an earlier one of its `kind`, and nothing else."""
    if path.exists() and not path.is_file():
        raise SaltusError(f"{path} is not a plain file, and so not {kind}; give --out a file")
    folder = next(parent for parent in path.resolve().parents if parent.exists())
    if not (folder.is_dir() and os.access(folder, os.W_OK)):
        raise SaltusError(f"{folder} is not a folder that can be written in; give --out a file elsewhere")
    if path.exists() and path.stat().st_size:
        with path.open("rb") as file:
            if not is_one(file):
                raise SaltusError(f"{path} exists and is not {kind}; give --out another file")
