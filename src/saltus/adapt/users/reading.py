"""Reading users from a plain table, or from LaMP's files with an entry for each question or each user."""

import json
import logging
import re
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from saltus.adapt.users import dates, ids
from saltus.adapt.users.recipe import Data
from saltus.adapt.users.records import Item, User, by_date
from saltus.adapt.users.tasks import TASKS, UserTask
from saltus.errors import SaltusError
from saltus.logs.datafiles import faults_at, read_rows, text_field
from saltus.logs.fields import column_name

log = logging.getLogger("saltus")

USER = ("user", "user_id", "userid", "username", "user_name", "author")
INPUT = ("input", "prompt", "question", "request")
OUTPUT = ("output", "answer", "response", "completion", "reply", "label", "text")
DATE = ("date", "timestamp", "time", "datetime", "created_at")
SPLITS = {"": False, "train": False, "history": False, "test": True, "query": True}
MAX_LABELS = 30
Row = Mapping[str, Any]


class UserData(NamedTuple):
    users: list[User]
    task: str


class _Entry(NamedTuple):
    place: str
    user: str
    item: Item
    """The item, whose date is still as the file wrote it."""
    is_query: bool


def read_users(
    path: Path, data: Data, spelling: Callable[[str], str] = ids.tidy, resuming: bool = False
) -> UserData:
    """Read a file's users. `spelling` maps an id in the file to the id in the store.

    When `resuming`, unread columns are not refused, since they were accepted when the store was begun.
    """
    rows = [(place, row) for place, row, _ in read_rows(path, dict, (*USER, *INPUT, *OUTPUT, *DATE))]
    if not rows:
        raise SaltusError(f"{path} has no rows")
    if isinstance(rows[0][1].get("profile"), list):
        task = data.task or _lamp_task(path, [row for _, row in rows])
        names, entries = _from_lamp(path, rows, TASKS[task])
    else:
        entries = _from_table(path, rows, data.ignore_columns, resuming)
        names, task = list(dict.fromkeys(entry.user for entry in entries)), data.task or _table_task(entries)
    stored_ids = {name: spelling(name) for name in names}
    raw_dates = [entry.item.date for entry in entries if entry.item.date]
    day_first = dates.is_day_first(raw_dates, path) if data.day_first is None else data.day_first
    if 0 < len(raw_dates) < sum(not entry.is_query for entry in entries):
        log.warning("some history in %s has no date, and counts as the newest", path)
    items: dict[tuple[str, bool], list[Item]] = defaultdict(list)
    for place, name, item, is_query in entries:
        with faults_at(place):
            if TASKS[task].kind == "rating" and not re.fullmatch(r"[1-4](\.\d+)?|5(\.0+)?", item.output):
                raise ValueError(f"a rating is from 1 to 5, not {item.output!r:.60}")
            date = item.date and dates.sortable(item.date, day_first)
        items[stored_ids[name], is_query].append(item.model_copy(update={"date": date}))
    users = [
        User(id=name, history=by_date(items[name, False]), queries=by_date(items[name, True]))
        for name in dict.fromkeys(stored_ids.values())
    ]
    kept = [user.trainable() for user in users]
    if count := sum(len(user.history) for user in users) - sum(len(user.history) for user in kept):
        log.info("Leaving out %d rows of %s that repeat its test rows.", count, path)
    return UserData([user.holding_out(data.held_out) for user in kept], task)


def _from_table(
    path: Path, rows: Sequence[tuple[str, Row]], ignore: Collection[str], resuming: bool
) -> list[_Entry]:
    ignored = set(map(column_name, ignore))
    rows = [(place, {key: value for key, value in row.items() if key not in ignored}) for place, row in rows]
    present = {key for _, row in rows for key in row}
    output = next((name for name in OUTPUT if name in present), OUTPUT[0])
    inputs = [name for name in (*INPUT, "text") if name != output]
    entries, blank = [], []
    for place, row in rows:
        with faults_at(place, row):
            split = _optional(row, "split").lower()
            if split not in SPLITS:
                raise ValueError(f"split is train or test, not {split!r:.60}")
            if output not in present:
                raise KeyError(output)
            item = Item(
                input=_optional(row, *inputs),
                output=_optional(row, output),
                date=_optional(row, *DATE) or None,
                id=_optional(row, "id") or None,
            )
            entry = _Entry(place, _id(row, *USER), item, SPLITS[split])
        if item.output:
            entries.append(entry)
        else:
            blank.append(place)
    if not entries:
        raise SaltusError(f"every {output} in {path} is blank")
    if unread := _unread_columns([row for _, row in rows], inputs, output):
        if not resuming:
            raise SaltusError(
                f"{path} has columns that would not be read: {', '.join(unread)}. Only user, input, output, "
                "date, split and id are; rename or join them, or leave them out with "
                f"--set 'data.ignore_columns={json.dumps([*ignore, *unread], ensure_ascii=False)}'"
            )
        log.info("Leaving out these columns of %s: %s", path, ", ".join(unread))
    if blank:
        log.warning("leaving out %d rows whose %s is blank. The first: %s", len(blank), output, blank[0])
    return entries


def _unread_columns(rows: Sequence[Row], inputs: Sequence[str], output: str) -> list[str]:
    """The columns with a value that no item gets. Of two input columns, only the first is read."""
    unread = set()
    for row in rows:
        filled = [name for name in row if _is_filled(row[name])]
        input_column = next((name for name in inputs if name in filled), None)
        unread.update(set(filled) - {*USER, input_column, output, *DATE, "split", "id"})
    return sorted(unread)


def _table_task(entries: Sequence[_Entry]) -> str:
    outputs = {entry.item.output for entry in entries}
    return "labels" if len(outputs) <= min(MAX_LABELS, len(entries) / 3) else "text"


def _from_lamp(path: Path, rows: Sequence[tuple[str, Row]], task: UserTask) -> tuple[list[str], list[_Entry]]:
    """The users' ids and their items. Where a file has an entry for each question, each counts as a user."""
    if not task.output:
        raise SaltusError(f"{path} is in LaMP's layout, so data.task is one of LaMP's")
    names: dict[str, None] = {}
    entries, golds = [], {} if "query" in rows[0][1] else _golds(path)
    for place, row in rows:
        with faults_at(place, row):
            name = _id(row, "user_id" if "query" in row else "id")
            if name in names:
                raise ValueError(f"it repeats the id {name!r}")
            names[name] = None
            history = _objects(row, "profile")
            queries = _objects(row, "query") if "query" in row else [{**row, "gold": golds.get(name)}]
        for item in history:
            with faults_at(f"an item of {place}", item):
                entries.append(_Entry(place, name, _history_item(item, task), False))
        for query in queries if golds or "query" in row else ():
            with faults_at(f"a query of {place}", query):
                text = re.sub(
                    rf"\A{task.lamp_instruction}", "", text_field(query, "input"), flags=re.DOTALL
                ).strip()
                query_item = Item(input=text, output=text_field(query, "gold").strip(), id=_id(query, "id"))
            entries.append(_Entry(place, name, query_item, True))
    return list(names), entries


def _history_item(item: Row, task: UserTask) -> Item:
    date = _optional(item, *DATE) or None
    if task.output == "citation" and "citation" not in item:  # LaMP's own file has just the user's papers.
        return Item(output=text_field(item, "title"), date=date)
    text = (
        _optional(item, task.input) if task.input in item or not task.input else text_field(item, task.input)
    )
    return Item(input=text, output=text_field(item, task.output).strip(), date=date)


def _golds(questions: Path) -> dict[str, str]:
    """The reference answers from beside the questions: `dev_outputs.json` for `dev_questions.json`."""
    path = questions.with_name(questions.name.replace("questions", "outputs"))
    if path == questions or not path.is_file():
        log.warning("%s has no file of outputs beside it, so only its history is read", questions)
        return {}
    golds: dict[str, str] = {}
    for place, row, _ in read_rows(path, dict):
        with faults_at(place, row):
            golds |= {_id(gold, "id"): text_field(gold, "output") for gold in _objects(row, "golds")}
    return golds


def _lamp_task(path: Path, rows: Sequence[Row]) -> str:
    profiles = (row["profile"] for row in rows if isinstance(row.get("profile"), list))
    fields = {key for profile in profiles for item in profile if isinstance(item, dict) for key in item}
    if "which reference is related" in str(rows[0].get("input")):
        return "LaMP_1"
    for name, task in TASKS.items():
        if task.output and {task.input, task.output} - {""} <= fields:
            return name
    raise SaltusError(f"the history in {path} fits none of LaMP's tasks; set data.task")


def _objects(row: Row, key: str) -> list[Row]:
    items = row[key]
    if not isinstance(items, list) or not all(isinstance(item, Mapping) for item in items):
        raise ValueError(f"{key} should be a list of objects")
    return items


def _id(row: Row, *names: str) -> str:
    """An id as text. A column with an empty cell may have turned 12 into 12.0, which is undone."""
    integers = {
        key: int(value) for key, value in row.items() if isinstance(value, float) and value.is_integer()
    }
    empty = {key: "" for key in names if row.get(key) != row.get(key)}  # NaN.
    name = text_field({**row, **integers, **empty}, *names)
    if not ids.tidy(name):
        raise ValueError(f"its {names[0]} is blank")
    return name


def _optional(row: Row, *names: str) -> str:
    filled = [name for name in names if _is_filled(row.get(name))]
    if filled and hasattr(row[filled[0]], "isoformat"):  # Parquet has a type for dates.
        return str(row[filled[0]].isoformat())
    return text_field(row, *filled).strip() if filled else ""


def _is_filled(value: Any) -> bool:
    return value not in (None, "") and value == value  # Not NaN.
