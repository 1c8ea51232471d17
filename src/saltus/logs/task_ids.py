"""Finds each episode's task id. Prompts never decide it: tasks may share one, and attempts may not."""

import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from typing import Any

from saltus.logs import fields
from saltus.logs.scan import Format, Record
from saltus.logs.values import as_id, as_string, is_blank
from saltus.records import Episode, as_text
from saltus.seeds import wide

_NUMBERED = re.compile(r"[A-Za-z]{0,10}[-_ /]?\d+")

Survey = Callable[[Format], Iterator[Record]]
"""A function that reads all records of a format again."""


def _with_header(record: Record) -> dict[str, Any]:
    """Merge a record with the task id of its enclosing object, as in `{"task_id": 1, "rollouts": [...]}`."""
    outer = {name: record.header[name] for name in fields.TASK if name in record.header}
    return outer | record.value if outer else record.value


class TaskFields:
    """Chooses the field that holds the task id."""

    def __init__(self, survey: Survey) -> None:
        self._survey = survey
        self._chosen: dict[tuple[str, ...], str | None] = {}

    def of(self, record: Record, format: Format) -> str | None:
        """Return the task id's path. If field names do not settle it, their values over all files do."""
        value = _with_header(record)
        certain = fields.present(value, format.task_fields)
        if len(certain) == 1 or not format.task_fields:
            return certain[0] if certain else None
        candidates = certain or [
            path for path in fields.present(value, fields.MAYBE_TASK) if _is_name(fields.get(value, path))
        ]
        if not candidates:
            return None
        if (key := (format.name, *candidates)) not in self._chosen:
            fallback = certain[0] if certain else None
            self._chosen[key] = _grouping(candidates, self._survey(format)) or fallback
        return self._chosen[key]


class IdCollisions:
    """Puts episodes that share an id in separate groups, if the id is unreliable and the prompts differ.

    A guessed field may be a category, and numbers may restart in each file.
    """

    def __init__(self) -> None:
        self._tasks: set[int] = set()
        self._by_prompt: dict[int, str] = {}
        self._by_file: dict[int, str] = {}

    def separate(self, episode: Episode, record: Record, is_guess: bool) -> Episode:
        if not episode.steps or not (is_guess or _NUMBERED.fullmatch(episode.task_id)):
            return episode
        # In tau-bench a model plays the user, who opens each attempt in other words.
        prompt = fields.get(record.value, "info.task.instruction")
        digest = wide(prompt or (episode.system, as_text(episode.steps[0].observation)))
        task = hash(episode.group_key)
        label = f"prompt {digest:016x}" if task in self._tasks else ""
        self._tasks.add(task)
        label = self._by_prompt.get(hash((task, digest)), label)
        if not is_guess:
            label = self._by_file.setdefault(hash((task, record.source.name)), label)
        self._by_prompt.setdefault(hash((task, digest)), label)
        return replace(episode, group=": ".join(filter(None, (episode.group, label)))) if label else episode


def task_at(record: Record, path: str | None) -> str | None:
    value = _with_header(record)
    return None if fields.get(value, path) in (None, "") else fields.read(value, path, as_id)


def _is_name(value: Any) -> bool:
    return isinstance(value, str | int | float) and not isinstance(value, bool) and not is_blank(value)


def _grouping(paths: list[str], records: Iterable[Record]) -> str | None:
    """Return the first field that is neither the same in all records nor different in each."""
    seen: dict[str, set[int]] = {path: set() for path in paths}
    counts = dict.fromkeys(paths, 0)
    for record in records:
        for path in paths:
            name = fields.get(_with_header(record), path) if isinstance(record.value, dict) else None
            if _is_name(name):
                seen[path].add(hash(as_string(name).strip().removesuffix(".0")))
                counts[path] += 1
        if 1 < len(seen[paths[0]]) < counts[paths[0]]:
            break  # No later record can change the answer.
    return next((path for path in paths if 1 < len(seen[path]) < counts[path]), None)
