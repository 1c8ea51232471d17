"""The files that paths stand for."""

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
    path: Path
    named: bool = True
    """False for a file that was found in a folder, and so may be no log at all."""
    copy: IO[bytes] | None = None
    """What came through a pipe."""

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
    """In the order given; the files of a folder in order of name. A file that is named twice comes once."""
    inputs = []
    for given in [paths] if isinstance(paths, str | os.PathLike) else several(paths, "paths"):
        if not isinstance(given, str | os.PathLike):
            raise SaltusError(f"logs are read from files, not from a {type(given).__name__}; save it as JSON")
        if (path := Path(given)).is_dir():
            if not (found := list(_below(path))):
                raise SaltusError(f"there is no log in {path}; name a file, or one ending in .jsonl or .json")
            inputs += [Input(file, named=False) for file in found]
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


def _below(folder: Path) -> Iterator[Path]:
    if is_run(folder):
        check_run_format(folder)
    if (folder / "episodes").is_dir():  # A run folder.
        folder /= "episodes"
    for path in sorted(folder.glob("[!.]*")):
        if path.is_dir() and not path.is_symlink():  # A link may lead in a circle.
            yield from _below(path)
        elif path.is_file() and suffix_of(path) in SUFFIXES:
            yield path


def rereadable(source: Input, stack: ExitStack) -> Input:
    """A pipe is copied to a temporary file, since some logs are read twice, and archives from their end."""
    if source.path.is_file() and not source.is_standard_input:
        return source
    copy = stack.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
    pipe = sys.stdin.buffer if source.is_standard_input else stack.enter_context(source.path.open("rb"))
    shutil.copyfileobj(pipe, copy)
    return Input(source.path, copy=copy)
