"""Checks on what Python callers pass, for the mistakes that the command line's spelling invites."""

import os
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, TypeVar

from saltus.errors import SaltusError
from saltus.records import Episode

T = TypeVar("T")


def episodes_in(given: Iterable[Episode]) -> Iterator[Episode]:
    """Yield the episodes, checking each as it is read, since they may not all fit in memory."""
    if isinstance(given, str | os.PathLike):
        raise SaltusError(
            f"episodes are wanted, not a path; pass saltus.logs.read({os.fspath(given)!r:.200})"
        )
    if not isinstance(given, Iterable):
        raise SaltusError(f"a list of episodes is wanted, not one {type(given).__name__}")
    for i, episode in enumerate(given):
        if not isinstance(episode, Episode):
            raise SaltusError(
                f"episodes[{i}] should be a saltus.Episode, not {type(episode).__name__}; "
                "saltus.logs.read makes them from a file"
            )
        yield episode


def several(given: Iterable[T], name: str) -> list[T]:
    """Make a list. A string or a path is refused, and not read letter by letter."""
    if isinstance(given, str | os.PathLike) or not isinstance(given, Iterable):
        example = given.split(",") if isinstance(given, str) else [given]
        raise SaltusError(f"{name} should be a list, as in {example!r:.200}")
    return list(given)


def by_key(given: Mapping[str, Any] | None, name: str) -> Mapping[str, Any]:
    if not isinstance(given, Mapping | None):
        raise SaltusError(f"{name} should be a dict, as in {{'key': value}}, not {given!r:.200}")
    return given or {}
