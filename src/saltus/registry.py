"""Finds methods, bundled recipes and parts by name. Only TOML is read until a part is asked for.

A method is a folder with a `method.toml`, whose `[provides]` table names its parts. Another package adds one
by naming the folder's package in the entry point group `saltus.methods`.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache
from importlib.metadata import entry_points
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from saltus import parts
from saltus.errors import SaltusError, describe, unknown

ROOT = Path(__file__).parent
METHOD_FILE = "method.toml"
KINDS = {
    "env": "environment",
    "agent": "agent",
    "source": "source",
    "forks": "forking rule",
    "select": "selection",
    "turns": "turn weighting",
    "signals": "signal",
    "critic": "critic",
    "credit": "method",
    "objective": "loss term",
    "evolve": "method",
    "unlearn": "unlearning term",
    "adaptation": "adaptation loss",
    "prompt": "prompt format",
}
"""The kinds of part, as `[provides]` and recipes spell them, and what messages call one."""


@dataclass(frozen=True)
class Entry:
    """A method, or a recipe that has a name."""

    name: str
    path: Path
    tables: dict[str, Any]
    """The file as it is written, without what it extends."""
    package: str
    """The module names in its `[provides]` are relative to this."""

    @property
    def is_method(self) -> bool:
        return self.path.name == METHOD_FILE

    @property
    def command(self) -> str:
        """The command that runs it. `train` stands for `evolve` too, which reads the same tables."""
        return self.tables.get("command", "train")


@cache
def entries() -> dict[str, Entry]:
    """Every method, the other recipes in its folder, and the recipes of the built-in tasks."""
    folders = [("saltus", ROOT / "recipes")]
    folders += [(f"saltus.methods.{path.name}", path) for path in sorted((ROOT / "methods").iterdir())]
    named: dict[str, Entry] = {}
    for package, folder in [*folders, *_plugins()]:
        for path in sorted(folder.glob("*.toml")):
            name = folder.name if path.name == METHOD_FILE else path.stem
            if name in named:
                raise SaltusError(f"{named[name].path} and {path} both have the name {name!r}; rename one")
            named[name] = Entry(name, path, parts.read_toml(path), package)
    return named


def recipes(command: str | None = None) -> dict[str, Path]:
    """The file of each name, for one command or for all."""
    return {name: entry.path for name, entry in entries().items() if command in (None, entry.command)}


@cache
def provided(kind: str) -> dict[str, str]:
    """The `module:Name` of each part of this kind."""
    located: dict[str, str] = {}
    for entry in [_core(), *entries().values()]:
        provides = parts.check(entry.tables.get("provides", {}), dict[str, dict[str, str]], "provides")
        for misspelt in provides.keys() - KINDS.keys():
            raise SaltusError(f"{entry.path}: {unknown('kind of part', misspelt, KINDS)}")
        for name, target in provides.get(kind, {}).items():
            if name in located:
                raise SaltusError(f"{entry.path} provides {kind}.{name}, as {located[name]} does; rename it")
            located[name] = f"{entry.package}.{target}"
    return located


def load(kind: str, name: str) -> parts.Part:
    """Import a part by its registered name, or as `package.module:Name` or `./file.py:Name`."""
    return parts.load(name, provided(kind), KINDS[kind])


@cache
def _core() -> Entry:
    return Entry("", ROOT / "parts.toml", parts.read_toml(ROOT / "parts.toml"), "saltus")


def _plugins() -> Iterator[tuple[str, Path]]:
    for point in sorted(entry_points(group="saltus.methods"), key=lambda point: point.value):
        fault = f"the entry point {point.name} = {point.value!r} in the group saltus.methods"
        try:
            spec = find_spec(point.module)
        except Exception as error:
            raise SaltusError(f"{fault} cannot be imported: {describe(error)}") from error
        folder = Path(next(iter((spec and spec.submodule_search_locations) or ()), ""))
        if not (folder.name and (folder / METHOD_FILE).is_file()):
            raise SaltusError(f"{fault} must name a package that holds a {METHOD_FILE}")
        if point.name != folder.name:
            raise SaltusError(f"{fault} must have the name of that package's folder, {folder.name}")
        yield point.module, folder
