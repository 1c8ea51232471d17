"""Writing episodes as strict JSON, all of a file or none of it."""

import json
import math
import os
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from saltus.errors import SaltusError
from saltus.files import atomic
from saltus.logs.encoding import VERSION, VERSION_KEY, Row, encode
from saltus.logs.images import stored_once
from saltus.records import Episode


def write(path: str | os.PathLike[str], episodes: Iterable[Episode]) -> None:
    """Write episodes to a file, replacing it in one move."""
    write_rows(Path(path), map(encode, episodes))


def write_rows(path: Path, rows: Iterable[Row], images: Path | None = None) -> None:
    """`images` is a folder that the logs of a run share."""
    if path.exists() and not path.is_file():
        raise SaltusError(f"cannot write episodes to {path}, which is not a plain file; name a file")
    with atomic(path.resolve()) as scratch, scratch.open("w", encoding="utf-8", newline="\n") as file:
        file.writelines(map(as_line, stored_once(rows, images)))


def credited_row(row: Row, advantages: Sequence[float | None]) -> Row:
    """A row as it was read, unknown keys included, with an advantage on each step."""
    steps = [{**step, "advantage": value} for step, value in zip(row["steps"], advantages, strict=True)]
    return {VERSION_KEY: VERSION, **row, "steps": steps}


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


def check_replaceable(path: Path) -> None:
    """A command's output may replace a log that Saltus could have written, and nothing else."""
    if path.is_file() and path.stat().st_size:
        with suppress(OSError, ValueError, TypeError), path.open("rb") as file:
            if "steps" in (first := json.loads(file.readline())) and "task_id" in first:
                return
        raise SaltusError(f"{path} exists and is not a log of episodes; give --out another file")
