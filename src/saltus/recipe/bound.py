"""A table of a recipe, bound to the part that it names, with that part's settings checked."""

import copy
from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar

from pydantic_core import CoreSchema, core_schema

from saltus import parts, registry
from saltus.declarations import declaration_of, names_in
from saltus.errors import SaltusError, unknown
from saltus.parts import Part

Folders = Mapping[str, Path]
"""For each dotted key, the folder of the file that gave its value."""


class Bound(Mapping[str, Any]):
    """Calling it calls the part with its settings. As a mapping, it is the table that `recipe.toml` gets.

    Each subclass is one kind of part. An optional table that is left out is empty, and so false.
    """

    kind: ClassVar[str]
    inputs: ClassVar[int] = 1
    """How many leading parameters of the part Saltus fills."""
    default: ClassVar[str | None] = None
    is_optional: ClassVar[bool] = False
    name_key: ClassVar[str] = "name"
    common_keys: ClassVar[tuple[str, ...]] = ()
    """Keys that the table takes for any part, and that the part is not given."""

    def __init__(self, table: Mapping[str, Any], folders: Folders | None = None, place: str = "") -> None:
        """`place` is the table's dotted key, if that is not the kind's name."""
        self.place, self.name = place or self.kind, ""
        self.settings: dict[str, Any] = {}
        self._table: dict[str, Any] = {}
        if self.is_optional and not table:
            return
        self.name, self.part = self._find(table, self.place)
        given = {key: value for key, value in table.items() if key != self.name_key}
        if self.name_key not in table:
            self._refuse_keys_of_others(given)
        self.settings = parts.settings(
            self.part,
            {key: value for key, value in given.items() if key not in self.common_keys},
            inputs=self.inputs_of(self.part),
            prefix=f"{self.place}.",
            beside=(self.name_key, *self.common_keys),
        )
        # A default that TOML cannot hold is left to the part; a given value is kept as it was written.
        written = {k: v for k, v in (self.settings | given).items() if k in given or _is_plain(v)}
        for key in given.keys() & self.settings.keys():
            value = self.settings[key]
            if isinstance(given[key], str) and type(value) in (int, float, bool):
                written[key] = value
            elif _holds_paths(value):
                folder = (folders or {}).get(f"{self.place}.{key}", Path())
                paths = [parts.path_from(folder, path).resolve() for path in _as_list(value)]
                self.settings[key] = paths[0] if isinstance(value, Path) else type(value)(paths)
                written[key] = str(paths[0]) if isinstance(value, Path) else list(map(str, paths))
        listed = {key: list(value) if type(value) is tuple else value for key, value in written.items()}
        self._table = {self.name_key: self.name, **listed}

    def _refuse_keys_of_others(self, table: Mapping[str, Any]) -> None:
        """A table that names no part may have been written for another than the default."""
        for key in sorted(table.keys() - set(self.keys_taken(table))):
            takers = []
            for name in sorted(registry.provided(self.kind)):
                with suppress(SaltusError):  # Its extra may not be installed.
                    takers += [name] * (key in self.keys_taken({self.name_key: name}))
            if takers:
                raise SaltusError(
                    f"{self.place}.{key} is no setting of {self.name}, the default; "
                    f"set {self.place}.{self.name_key} to one that has it: {', '.join(takers)}"
                )

    @classmethod
    def inputs_of(cls, part: Part) -> int:
        return cls.inputs

    @classmethod
    def keys_taken(cls, table: Mapping[str, Any]) -> list[str]:
        """The keys that a table may have, given the part that it names."""
        _, part = cls._find(table, cls.kind)
        return [cls.name_key, *parts.parameters(part, cls.inputs_of(part)), *cls.common_keys]

    @classmethod
    def _find(cls, table: Mapping[str, Any], place: str) -> tuple[str, Part]:
        name, key = table.get(cls.name_key, cls.default), f"{place}.{cls.name_key}"
        if name is None and (misspelt := parts.near_miss(cls.name_key, table)):
            raise unknown("key", f"{place}.{misspelt}", [key])
        if not isinstance(name, str):
            known = ", ".join(sorted(registry.provided(cls.kind)))
            raise SaltusError(f"{key} must name the {registry.KINDS[cls.kind]}: {known} or ./file.py:Name")
        file, _, attribute = name.rpartition(":")
        if file.endswith(".py") and attribute.isidentifier() and not parts.path_from(Path(), file).is_file():
            raise SaltusError(
                f"{key}: there is no file {file}; if it has moved, add --set {key}=./{Path(name).name}"
            )
        try:
            return name, registry.load(cls.kind, name)
        except SaltusError as error:
            raise SaltusError(f"{place}: {error}") from error

    def __call__(self, *inputs: Any) -> Any:
        return self.part(*inputs, **self.settings)

    def __str__(self) -> str:
        return f"the {registry.KINDS[self.kind]} {self.name}"

    @cached_property
    def needs(self) -> frozenset[str]:
        return self._declared("needs")

    @cached_property
    def gives(self) -> frozenset[str]:
        return self._declared("gives")

    @cached_property
    def prevents(self) -> frozenset[str]:
        return self._declared("prevents")

    @property
    def loads(self) -> frozenset[str]:
        return self._declared("loads")

    def _declared(self, field: str) -> frozenset[str]:
        return names_in(getattr(declaration_of(self.part), field) if self else (), self.settings)

    def check(self, recipe: object) -> None:
        """Run the part's own check of the recipe, if it declares one."""
        if self and (check := declaration_of(self.part).check):
            check(recipe)

    def written(self) -> dict[str, Any]:
        return copy.deepcopy(self._table)

    def __getitem__(self, key: str) -> Any:
        return self._table[key]

    def __iter__(self) -> Iterator[str]:
        return iter(self._table)

    def __len__(self) -> int:
        return len(self._table)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self._table!r})"

    def __reduce__(self) -> tuple[Any, ...]:
        """Another process binds the table anew, since a part from a user's file cannot be pickled."""
        return type(self), (self._table, None, self.place)

    @classmethod
    def __get_pydantic_core_schema__(cls, source: Any, handler: Any) -> CoreSchema:
        serializer = core_schema.plain_serializer_function_ser_schema(Bound.written)
        return core_schema.is_instance_schema(cls, serialization=serializer)


def _as_list(value: Any) -> list[Any]:
    return list(value) if isinstance(value, list | tuple) else [value]


def _holds_paths(value: Any) -> bool:
    items = _as_list(value)
    return bool(items) and all(isinstance(item, Path) for item in items)


def _is_plain(value: Any) -> bool:
    if type(value) in (list, tuple):
        return all(map(_is_plain, value))
    return type(value) in (str, int, float, bool)
