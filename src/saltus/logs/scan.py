"""What containers, formats and the reader hand to one another."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from saltus.logs import fields
from saltus.logs.inputs import Input
from saltus.logs.options import Options
from saltus.records import Episode

DEMONSTRATION, SCRIPT = "demonstration", "script"
"""The `actor` of a turn that the policy did not write. The first kind never becomes a step."""
MASKED = "masked"
"""The `actor` of a step that is credited like any other, and that its log marks as not to be learned."""


@dataclass(frozen=True, slots=True)
class Record:
    """One value of a file: an episode, or a step."""

    value: Any
    source: Input
    number: int
    """Counted from 1 in its file."""
    where: str
    """As a person would look for it, such as `line 7`."""
    header: Mapping[str, Any] = field(default_factory=dict)
    """The other fields of the object whose list it came from."""

    @property
    def place(self) -> str:
        return f"{self.source.name}, {self.where}"


@dataclass(slots=True)
class Scan:
    """One pass over the inputs, and what it has to tell."""

    options: Options
    inputs: set[Path]
    columns: frozenset[str] = frozenset()
    """Names by which a table's header is known, in place of a log's."""
    used: dict[str, dict[str, None]] = field(default_factory=dict)
    """For each thing that was looked for, such as the task, the places where it was found."""
    warnings: dict[str, None] = field(default_factory=dict)
    counts: Counter[str] = field(default_factory=Counter)
    """Warnings that hold for a number of episodes or turns."""
    unknown_keys: set[str] = field(default_factory=set)
    companions: set[Path] = field(default_factory=set)
    """Files that are no logs, but were read with one."""
    continued: dict[Path, bool] = field(default_factory=dict)
    """For each file of a format that can span files: whether it was read as the rest of another."""

    def use(self, what: str, place: str) -> None:
        self.used.setdefault(what, {})[place] = None

    def warn(self, message: str) -> None:
        self.warnings[message] = None


@dataclass(frozen=True, slots=True)
class Format:
    name: str
    recognises: Callable[[dict[str, Any], Options], bool]
    episode: Callable[[Record, Scan], Episode]
    """The conversation. Its `task_id` is empty, or what stands in where no field names the task."""
    task_fields: tuple[str, ...] = fields.TASK
    reward_fields: tuple[str, ...] = (*fields.REWARD, *fields.SUCCESS, *fields.MAYBE_REWARD)
    gather: Callable[[Iterator[Record], Scan], Iterator[Record]] | None = None
    """Brings the records of a file to one an episode."""
