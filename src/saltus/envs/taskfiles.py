"""Tasks from a user's file: JSON Lines or a JSON list, plain or gzipped, or Parquet."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from saltus.envs.contract import Split, split_of
from saltus.errors import SaltusError
from saltus.logs.datafiles import Reader, read_rows, text_field
from saltus.records import Task
from saltus.seeds import derive

__all__ = ["read_rows", "read_tasks", "text_field"]


def read_tasks(file: Path, test_file: Path | None, split: Split, read: Reader) -> list[Task]:
    """A row's `split` says where it belongs, or else a hash of its data does. All of `test_file` is test."""
    if test_file and split == "test":
        return [task for task, _ in _tasks(test_file, read)]
    held_out = {"test": "train"} if test_file else {}
    return [
        task
        for task, stated in _tasks(file, read)
        if split == (stated or held_out.get(drawn := split_of(_content(task.data)), drawn))
    ]


def _tasks(path: Path, read: Reader) -> list[tuple[Task, str | None]]:
    found: dict[str, tuple[Task, str | None]] = {}
    for place, row, data in read_rows(path, read):
        name = next((row[key] for key in ("id", "task_id") if row.get(key) is not None), None)
        task = Task(f"{derive(_content(data)):08x}" if name is None else str(name), data)
        if (split := row.get("split")) not in (None, "train", "validation", "test"):
            raise SaltusError(f"{place}: split is train, validation or test, not {split!r}")
        if task.id in found:
            raise SaltusError(
                f"{place} repeats " + ("an earlier row" if name is None else f"the id {name!r}")
            )
        found[task.id] = task, split
    return list(found.values())


def _content(data: Mapping[str, Any]) -> str:
    return json.dumps(data, sort_keys=True)
