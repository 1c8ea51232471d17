"""Benchmarks of many runs keep a line for each finished one, and so resume without the runs' folders."""

import json
from collections import defaultdict
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from statistics import fmean
from typing import Any

from filelock import FileLock, Timeout

from saltus import files, logs

Row = dict[str, Any]
LAST_WEIGHTS = {"eval.every": 0, "output.max_episodes": 0, "output.keep_checkpoints": 1}
"""With no validation to pick an earlier checkpoint, a run tests its last weights."""


def read_records(path: Path) -> dict[str, Row]:
    return {row.pop("run"): row for row in read_lines(path)}


def finish(path: Path, jobs: Mapping[str, Callable[[], Row]]) -> dict[str, Row]:
    """Run the jobs that have no record in `path`, and return the records of all.

    Copies of a benchmark share the work: each takes the jobs that no other is running, then waits.
    """
    for timeout in (0, -1):
        for name in [name for name in jobs if name not in read_records(path)]:
            with suppress(Timeout), FileLock(path.with_suffix("") / f"{name}.lock", timeout=timeout):
                if name not in read_records(path):
                    print(f"{path.stem}: {name}", flush=True)
                    _add(path, name, jobs[name]())
    records = read_records(path)
    return {name: records[name] for name in jobs}


def _add(path: Path, name: str, record: Row) -> None:
    with FileLock(f"{path}.lock"):
        records = sorted((read_records(path) | {name: record}).items())
        rows = (json.dumps({"run": run, **row}, separators=(",", ":")) for run, row in records)
        files.write_text(path, "".join(f"{row}\n" for row in rows))


def read_lines(path: Path) -> list[Row]:
    return list(map(json.loads, path.read_text(encoding="utf-8").splitlines())) if path.exists() else []


def training_metrics(run: Path) -> list[Row]:
    """Return the metrics of each update after the warm-up."""
    return [row for row in read_lines(run / "metrics.jsonl") if row["stage"] != "warmup"]


def wins(log: Path) -> list[float]:
    """Return the success on each task of a test, in the order of their ids."""
    by_task = defaultdict(list)
    for episode in logs.read(log):
        by_task[episode.task_id].append(bool(episode.success))
    return [round(fmean(by_task[task]), 4) for task in sorted(by_task)]
