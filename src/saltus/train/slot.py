"""A table of a recipe that names a part, and how it becomes the thing that it names."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from saltus import parts
from saltus.errors import SaltusError, unknown
from saltus.parts import Part

Folders = Mapping[str, Path]
"""For each dotted key, the folder of the file that gave its value."""


@dataclass(frozen=True)
class Slot:
    table: str
    kind: str
    built_in: Mapping[str, Part | str]
    inputs: Callable[[Part], int]
    """How many of a part's parameters Saltus fills."""
    default: str | None = None
    key: str = "name"
    beside: tuple[str, ...] = ()
    """Other keys of the table that are not the part's. They are kept as they are."""

    def load(self, table: Mapping[str, Any]) -> tuple[Part, dict[str, Any]]:
        """The part that the table names, and the rest of the table."""
        given = dict(table)
        name = given.pop(self.key, self.default)
        if not isinstance(name, str):
            built_in = ", ".join(self.built_in)
            raise SaltusError(
                f"{self.table}.{self.key} must name the {self.kind}: {built_in} or ./file.py:Name"
            )
        file, _, attribute = name.rpartition(":")
        if file.endswith(".py") and attribute.isidentifier() and not parts.path_from(Path(), file).is_file():
            key, here = f"{self.table}.{self.key}", Path(name).name
            raise SaltusError(f"{key}: there is no file {file}; if it has moved, add --set {key}=./{here}")
        try:
            return parts.load(name, self.built_in, self.kind), given
        except SaltusError as error:
            raise SaltusError(f"{self.table}: {error}") from error

    def resolve(self, table: Mapping[str, Any], folders: Folders | None = None) -> dict[str, Any]:
        """The table, checked against the part's signature and with its defaults."""
        if self.key not in table and not self.default and (misspelt := parts.near_miss(self.key, table)):
            raise unknown("key", f"{self.table}.{misspelt}", [f"{self.table}.{self.key}"])
        part, given = self.load(table)
        settings = self._settings(part, given)
        # A default that TOML cannot hold is left to the part; a given value is kept as it was written.
        written = {
            key: value for key, value in (settings | given).items() if key in given or _is_plain(value)
        }
        written = {key: list(value) if type(value) is tuple else value for key, value in written.items()}
        for key in given.keys() & settings.keys():
            folder = (folders or {}).get(f"{self.table}.{key}", Path())
            if isinstance(given[key], str) and type(settings[key]) in (int, float, bool):
                written[key] = settings[key]  # Or a check that reads the table would take "false" for true.
            written[key] = _absolute(settings[key], folder) or written[key]
        return {self.key: table.get(self.key, self.default), **written}

    def bind(self, table: Mapping[str, Any]) -> Part:
        """The part, with its settings filled in."""
        part, given = self.load(table)
        return partial(part, **self._settings(part, given))

    def _settings(self, part: Part, given: Mapping[str, Any]) -> dict[str, Any]:
        own, beside = self._own(given), (self.key, *self.beside)
        return parts.settings(part, own, inputs=self.inputs(part), prefix=f"{self.table}.", beside=beside)

    def _own(self, given: Mapping[str, Any]) -> dict[str, Any]:
        return {key: value for key, value in given.items() if key not in self.beside}


def _absolute(value: Any, folder: Path) -> Any:
    """A setting of type `Path`, or a list of them, read from `folder`; `None` for any other."""
    if isinstance(value, list | tuple):
        return all(paths := [_absolute(item, folder) for item in value]) and paths
    return str(parts.path_from(folder, value).resolve()) if isinstance(value, Path) else None


def _is_plain(value: Any) -> bool:
    if type(value) in (list, tuple):
        return all(map(_is_plain, value))
    return type(value) in (str, int, float, bool)
