"""Expands paths to files, folders, runs and standard input into the list of files to read."""

import os
import shutil
import sys
import tempfile
import tomllib
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import IO

from saltus.arguments import several
from saltus.errors import SaltusError, check_format
from saltus.files import is_run
from saltus.logs.options import STANDARD_INPUT, Paths

RUN_FORMAT = 1
"""The newest `format` of a run folder that can be read."""
SUFFIXES = (".jsonl", ".ndjson", ".json", ".traj", ".eval", ".parquet", ".csv", ".tsv", ".txt")


@dataclass(frozen=True, slots=True)
class Input:
    """One file or pipe to read."""

    path: Path
    named: bool = True
    """Whether the user named the file. One that was found in a folder may be no log at all."""
    copy: IO[bytes] | None = None
    """A temporary copy of what came through a pipe."""

    @property
    def is_standard_input(self) -> bool:
        return str(self.path) == STANDARD_INPUT

    @property
    def name(self) -> str:
        return "standard input" if self.is_standard_input else str(self.path)

    @contextmanager
    def open(self) -> Iterator[IO[bytes]]:
        if self.copy:
            self.copy.seek(0)
            yield self.copy
        else:
            with self.path.open("rb") as file:
                yield file


def suffix_of(path: Path) -> str:
    return Path(path.name.lower().removesuffix(".gz")).suffix


def find(paths: Paths) -> list[Input]:
    """List the files in the order given, a folder's by name. A file that is named twice is listed once."""
    inputs = []
    for given in [paths] if isinstance(paths, str | os.PathLike) else several(paths, "paths"):
        if not isinstance(given, str | os.PathLike):
            raise SaltusError(f"logs are read from files, not from a {type(given).__name__}; save it as JSON")
        path = Path(given)
        if path.is_dir():
            if not (files := list(_logs_in(path))):
                raise SaltusError(f"there is no log in {path}; name a file, or one ending in .jsonl or .json")
            inputs += [Input(file, named=False) for file in files]
        elif str(path) == STANDARD_INPUT or path.exists():
            inputs.append(Input(path))
        else:
            raise SaltusError(f"there is no file or folder {path}")
    distinct: dict[Path, Input] = {}
    for source in inputs:
        if (key := source.path.resolve()) not in distinct or source.named > distinct[key].named:
            distinct[key] = source
    return list(distinct.values())


def check_run_format(folder: Path) -> None:
    """Refuse a newer run. A damaged recipe is no reason to leave its episodes unread."""
    with suppress(OSError, ValueError, RecursionError):
        version = tomllib.loads((folder / "recipe.toml").read_text(encoding="utf-8-sig")).get("format")
        check_format(folder, version, RUN_FORMAT)


def _logs_in(folder: Path) -> Iterator[Path]:
    if is_run(folder):
        check_run_format(folder)
    if (folder / "episodes").is_dir():  # A run folder.
        folder /= "episodes"
    for path in sorted(folder.glob("[!.]*")):
        if path.is_dir() and not path.is_symlink():  # A link may lead in a circle.
            yield from _logs_in(path)
        elif path.is_file() and suffix_of(path) in SUFFIXES:
            yield path


def rereadable(source: Input, stack: ExitStack) -> Input:
    """Copy a pipe to a temporary file, since some logs are read twice, and archives from their end."""
    if source.path.is_file() and not source.is_standard_input:
        return source
    copy = stack.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
    pipe = sys.stdin.buffer if source.is_standard_input else stack.enter_context(source.path.open("rb"))
    shutil.copyfileobj(pipe, copy)
    return Input(source.path, copy=copy)
