"""Tasks from a user's file: JSON Lines or a JSON list, plain or gzipped, or Parquet."""

import json
import logging
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from saltus.envs.contract import Split, split_of
from saltus.errors import SaltusError
from saltus.logs.datafiles import Reader, faults_at, read_rows
from saltus.records import Task
from saltus.seeds import derive

log = logging.getLogger("saltus")

SPLITS: dict[str, Split] = {"train": "train", "test": "test"}
SPLITS |= dict.fromkeys(("validation", "valid", "val", "dev"), "validation")


def read_tasks(file: Path, test_file: Path | None, split: Split, read: Reader) -> list[Task]:
    """A row's `split` says where it belongs, or else a hash of its data does. All of `test_file` is test."""
    if test_file and split == "test":
        return [task for task, _ in _tasks(test_file, read, False)]
    placed = _tasks(file, read, bool(test_file))
    if test_file and split == "train":
        warn_of_test_rows(file, (own for _, own in placed))
    return [task for task, own in placed if own == split]


def split_of_row(row: Mapping[str, Any], content: str, has_test_file: bool) -> Split:
    """As the row states, or else by a hash. Beside a file of tests, the hash's tests are trained on."""
    if not (stated := "" if row.get("split") is None else str(row["split"]).strip().lower()):
        return "train" if (drawn := split_of(content)) == "test" and has_test_file else drawn
    if stated not in SPLITS:
        raise ValueError(f"split is train, validation or test, not {row['split']!r}")
    return SPLITS[stated]


def warn_of_test_rows(file: Path, splits: Iterable[Split]) -> None:
    if count := list(splits).count("test"):
        log.warning("leaving out %d rows of %s that are marked test, since env.test_file is set", count, file)


def _tasks(path: Path, read: Reader, has_test_file: bool) -> list[tuple[Task, Split]]:
    found: dict[str, tuple[Task, Split]] = {}
    for place, row, data in read_rows(path, read):
        content = json.dumps(data, sort_keys=True)
        name = next((row[key] for key in ("id", "task_id") if row.get(key) is not None), None)
        task = Task(f"{derive(content):08x}" if name is None else str(name), data)
        if task.id in found:
            repeated = "an earlier row" if name is None else f"the id {name!r}"
            raise SaltusError(f"{place} repeats {repeated}")
        with faults_at(place):
            found[task.id] = task, split_of_row(row, content, has_test_file)
    if not found:
        raise SaltusError(f"{path} is empty; write a task on each line")
    return list(found.values())
