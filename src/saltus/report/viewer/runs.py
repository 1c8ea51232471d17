"""A run folder, read as data. It may be a stranger's, so nothing that it names is imported."""

import json
import tomllib
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from saltus import logs
from saltus.errors import SaltusError, describe
from saltus.files import is_run
from saltus.logs.inputs import check_run_format
from saltus.records import Episode
from saltus.report.redaction import without_secrets

Table = dict[str, Any]

EPISODES = "episodes/update-*.jsonl"


@dataclass(frozen=True)
class Run:
    path: Path
    name: str
    recipe: str
    credit: Table
    """The recipe's `[credit]` table."""
    metrics: list[Table]
    validations: list[Table]
    summary: Table
    """The summary is empty until the run has finished."""

    def episodes(self) -> Iterator[Episode]:
        """The stored episodes. Each update has its own groups, since a recurring task was credited anew."""
        for path in sorted(self.path.glob(EPISODES)):
            update = f"{self.name}, update {path.stem.removeprefix('update-').lstrip('0')}"
            for episode in logs.read(path):
                yield replace(episode, group=f"{update}, group {episode.group}" if episode.group else update)

    def tokenizer(self) -> Path | None:
        """The saved tokenizer, which an unfinished run has only in its checkpoints."""
        saved = [*self.path.glob("*/tokenizer.json"), *self.path.glob("checkpoints/*/tokenizer.json")]
        return saved[0] if saved else None


def read_runs(paths: list[Path], notes: list[str]) -> list[Run]:
    """Read run folders. Each is named by the shortest end of its path that tells it from the others."""
    folders = list({path.resolve(): path for path in paths}.items())
    depth = 1
    while len({folder.parts[-depth:] for folder, _ in folders}) < len(folders):
        depth += 1
    return [_read_run(path, Path(*folder.parts[-depth:]).as_posix(), notes) for folder, path in folders]


def _read_run(path: Path, name: str, notes: list[str]) -> Run:
    if not is_run(path):
        raise SaltusError(f"{path} is not a run; name a folder that has recipe.toml and metrics.jsonl")
    check_run_format(path)

    def rows(file: Path) -> list[Table]:
        *whole, rest = _text(file).split("\n")
        if rest.endswith("}"):
            whole.append(rest)
        elif rest:
            notes.append(f"The last line of {file.name} in {name} is cut short, and was left out.")
        return [
            _table(json.loads, line, f"{file}, line {number},")
            for number, line in enumerate(whole, 1)
            if line
        ]

    recipe, summary = _text(path / "recipe.toml"), _text(path / "summary.json")
    credit = _table(lambda text: tomllib.loads(text).get("credit", {}), recipe, path / "recipe.toml")
    if not summary:
        notes.append(f"{name} has not finished, so it has no results on the test tasks.")
    metrics = rows(path / "metrics.jsonl")
    stored = len(list(path.glob(EPISODES)))
    if stored < len(metrics):
        notes.append(f"{name} kept the episodes of its last {stored:,} updates, of {len(metrics):,}.")
    return Run(
        path,
        name,
        without_secrets(recipe),
        credit,
        metrics,
        validations=rows(path / "held_out/validation.jsonl"),
        summary=_table(json.loads, summary or "{}", path / "summary.json"),
    )


def _text(path: Path) -> str:
    return path.read_text(encoding="utf-8", errors="replace") if path.is_file() else ""


def _table(parse: Callable[[str], Any], text: str, place: object) -> Table:
    try:
        table = parse(text)
    except (ValueError, RecursionError) as error:
        raise SaltusError(f"{place} is damaged ({describe(error)}); mend or remove it") from None
    if not isinstance(table, dict):
        raise SaltusError(f"{place} is damaged (it holds no table of names and values); mend or remove it")
    return table
