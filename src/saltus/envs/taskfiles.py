"""Reads tasks from a user's file (JSON Lines or a JSON list, plain or gzipped, CSV or Parquet), and splits
them.
"""

import ast
import json
import logging
from collections import Counter
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, Literal, NamedTuple

from saltus.envs.contract import Split, split_of
from saltus.errors import SaltusError
from saltus.logs.containers.delimited import guess_columns
from saltus.logs.datafiles import Reader, faults_at, read_rows
from saltus.logs.splits import SPLIT_NAMES
from saltus.records import Task
from saltus.retrieval.wording import wording
from saltus.seeds import derive, wide

log = logging.getLogger("saltus")

SplitBy = Literal["question", "row"]
"""A row that states no split is placed by a hash of its question, or of all its data."""

QUESTIONS = ("question", "problem", "query")
_LABELS = ("id", "_id", "task_id", "uid", "uuid", "idx", "index", "split")
_ANSWERS = (
    *("answer", "answers", "solution", "response", "completion", "output", "target", "label", "reference"),
    *("expected", "ground_truth", "rationale", "reasoning", "explanation"),
)
_STRICTNESS: tuple[Split, ...] = ("train", "validation", "test")


class Entry(NamedTuple):
    """A task, and what decides its split."""

    task: Task
    question: str
    """What the task asks, as `normalized` gives it."""
    stated: Split | None
    content: str
    """The text that `split_by = "row"` hashes."""


def question_of(data: Mapping[str, Any]) -> Any:
    """Return the question in a row of unknown form, or else all its fields but the id and the answer."""
    content = {key: value for key, value in data.items() if key.lower() not in _LABELS}
    asked = {key: value for key, value in content.items() if key.lower() not in _ANSWERS}
    question = next((value for key, value in asked.items() if key.lower() in QUESTIONS and value), None)
    return question or asked or content or dict(data)


def text_of(data: Mapping[str, Any]) -> str:
    """Return a task's prompt, or "" if its data have no field for one."""
    texts = {str(key).lower(): value for key, value in data.items() if isinstance(value, str)}
    return next(filter(None, map(texts.get, (*QUESTIONS, "prompt", "instruction", "request"))), "")


def without_repeats(tasks: Sequence[Task]) -> list[Task]:
    """Deduplicate tasks that differ only in ids and worked solutions, keeping the first of each."""
    firsts: dict[tuple[str, str], Task] = {}
    for task in tasks:
        ignored = {*_LABELS, *_ANSWERS} - {"answer"} if "answer" in task.data else set(_LABELS)
        content = {str(key): value for key, value in task.data.items() if str(key).lower() not in ignored}
        firsts.setdefault(("", normalized(content)) if text_of(task.data) else (task.id, ""), task)
    return list(firsts.values())


def read_tasks(
    file: Path,
    test_file: Path | None,
    split: Split,
    read: Reader,
    *,
    question: Callable[[Mapping[str, Any]], Any] = question_of,
    columns: Collection[str] = (),
    split_by: SplitBy = "question",
) -> list[Task]:
    """Read the tasks of one split. `question` picks a task's question, and `columns` mark a CSV header."""
    report = split == "train"  # Once for the three splits.
    tests = _entries(test_file, read, question, columns, report) if test_file else None
    if tests and split == "test":
        return [entry.task for entry in tests]
    entries = _entries(file, read, question, columns, report)
    splits = assign_splits(file, entries, tests, split_by, report)
    return [entry.task for entry, side in zip(entries, splits, strict=True) if side == split]


def assign_splits(
    file: Path,
    entries: Sequence[Entry],
    tests: Sequence[Entry] | None,
    split_by: SplitBy = "question",
    report: bool = True,
) -> list[Split | None]:
    """Give each entry a split, such that no question is in two. `None` marks an entry to leave out.

    A question goes to the most held-out split that any row states for it, and otherwise where its hash says.
    `tests`, from a file of their own, are the whole test split.
    """

    def hashed(text: str) -> Split:
        split = split_of(text)
        return "train" if split == "test" and tests else split

    claims = [entry.stated or (hashed(entry.content) if split_by == "row" else None) for entry in entries]
    sides: dict[str, Split] = {entry.question: "test" for entry in tests or ()}
    for entry, claim in zip(entries, claims, strict=True):
        if claim:
            sides[entry.question] = max(claim, sides.get(entry.question, claim), key=_STRICTNESS.index)
    splits: list[Split | None] = []
    left_out = Counter[str]()
    for entry, claim in zip(entries, claims, strict=True):
        side = sides.get(entry.question) or hashed(entry.question)
        if tests and claim == "test":
            left_out["are marked test, since env.test_file is set"] += 1
            splits.append(None)
        elif claim not in (None, side) or (tests and side == "test"):
            left_out[f"ask what a {side} task asks"] += 1
            splits.append(None)
        else:
            splits.append(side)
    for reason, count in left_out.items() if report else ():
        log.warning("leaving out %d rows of %s that %s", count, file, reason)
    return splits


def normalized(question: Any) -> str:
    """Serialise a JSON value with each string normalised by `wording`, for finding duplicates."""

    def walk(value: Any) -> Any:
        if isinstance(value, Mapping):
            return {key: walk(item) for key, item in value.items() if item is not None}
        if isinstance(value, list | tuple):
            return list(map(walk, value))
        return wording(str(value))

    return json.dumps(walk(question), sort_keys=True)


def stated_split(row: Mapping[str, Any]) -> Split | None:
    if not (stated := "" if row.get("split") is None else str(row["split"]).strip().lower()):
        return None
    if stated not in SPLIT_NAMES:
        raise ValueError(f"split is train, validation or test, not {row['split']!r}")
    return SPLIT_NAMES[stated]


def list_field(row: Mapping[str, Any], key: str) -> list[Any]:
    """Read a field that holds a list, a list written out as text, one value, or nothing."""
    value = row.get(key)
    if isinstance(value, str) and value.lstrip().startswith("["):
        with suppress(ValueError, SyntaxError, TypeError):
            value = ast.literal_eval(value.strip())
    return list(value) if isinstance(value, list | tuple) else [] if value in (None, "") else [value]


def _entries(
    path: Path,
    read: Reader,
    question: Callable[[Mapping[str, Any]], Any],
    columns: Collection[str],
    report: bool,
) -> list[Entry]:
    entries: dict[str, Entry] = {}
    repeats = 0
    for place, row, data in read_rows(path, read, columns or guess_columns(path)):
        content = json.dumps(data, sort_keys=True)
        with faults_at(place):
            stated = stated_split(row)
        name = next((str(row[key]) for key in ("id", "task_id") if row.get(key) not in (None, "")), None)
        if name in entries:
            raise SaltusError(f"{place} repeats the id {name!r}")
        if name is None:
            name = f"{derive(content):08x}"
            # Among 50,000 rows, two short hashes may well be equal.
            if name in entries and entries[name].content != content:
                name = f"{wide(content):016x}"
        if duplicate := entries.get(name):
            repeats += 1
            stated = max(filter(None, (stated, duplicate.stated)), key=_STRICTNESS.index, default=None)
        entries[name] = Entry(Task(name, data), normalized(question(data)), stated, content)
    if not entries:
        raise SaltusError(f"{path} is empty; write a task on each line")
    if repeats and report:
        log.warning("%d rows of %s repeat an earlier row, and count once", repeats, path)
    return list(entries.values())
