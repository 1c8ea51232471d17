"""Checking a recipe's fixed tables, and finding the key that a misspelt one was meant for."""

from collections.abc import Iterator
from typing import Any, TypeVar

import pydantic

from saltus import parts
from saltus.errors import SaltusError, unknown
from saltus.parts import flatten
from saltus.recipe.schema import PART_TABLES, Settings
from saltus.rollout.settings import Role
from saltus.settings import Config

T = TypeVar("T", bound=Config)


def validated(kind: type[T], data: dict[str, Any]) -> T:
    try:
        return kind.model_validate(_without_none(kind, data))
    except pydantic.ValidationError as error:
        fault = error.errors()[0]
        key = ".".join(map(str, fault["loc"]))
        if fault["type"] == "extra_forbidden":
            raise _unknown_key(kind, next(flatten({key: fault["input"]}))[0]) from None
        if fault["type"] in ("dict_type", "model_type"):
            raise SaltusError(
                f"{key} is a table; set one of its keys, as in [{key}] or --set {key}.name=..."
            ) from None
        raise parts.refusal(key, fault["input"], [fault]) from None


def _without_none(kind: type[Config], table: dict[str, Any]) -> dict[str, Any]:
    """A `None` asks for the default. Under a misspelt key of a fixed table it stays, to be refused."""

    def clean(table: dict[str, Any], prefix: str) -> dict[str, Any]:
        return {
            key: clean(value, f"{prefix}{key}.") if isinstance(value, dict) else value
            for key, value in table.items()
            if value is not None or not (prefix + key in known or prefix.startswith(open_tables))
        }

    known = {*known_keys(kind), *kind.model_fields}
    named = (
        *(table.kind for table in PART_TABLES),
        "stages",
        "signals",
        "objective",
        "rollout.roles",
        "model.template_options",
        "model.image_options",
    )
    open_tables = tuple(f"{name}." for name in named)
    return clean(table, "")


def known_keys(table: type[Config], prefix: str = "") -> Iterator[str]:
    for name, field in table.model_fields.items():
        if isinstance(field.annotation, type) and issubclass(field.annotation, Config):
            yield from known_keys(field.annotation, f"{prefix}{name}.")
        else:
            yield prefix + name


def _unknown_key(kind: type[Config], key: str) -> SaltusError:
    named = ["extends", "method", *(f"{table.kind}.{table.name_key}" for table in PART_TABLES)]
    known = [*known_keys(kind), *(named if kind is Settings else ())]
    table, _, name = key.rpartition(".")
    if table.startswith("rollout.roles."):
        known = list(known_keys(Role, f"{table}."))
    siblings = [other for other in known if other.rpartition(".")[0] == table]
    elsewhere = [other for other in known if other.rpartition(".")[2] == name]
    if elsewhere and not parts.near_miss(name, [other.rpartition(".")[2] for other in siblings]):
        return SaltusError(f"unknown key {key!r}; did you mean {' or '.join(map(repr, elsewhere))}?")
    return unknown("key", key, siblings or known)
