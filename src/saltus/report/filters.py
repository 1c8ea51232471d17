"""Choosing episodes by their metadata."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from decimal import Decimal, InvalidOperation
from typing import Any

from saltus.errors import SaltusError, unknown
from saltus.parts import flatten
from saltus.records import Episode


def matching(episodes: Iterable[Episode], where: Mapping[str, Any]) -> Iterator[tuple[int, Episode]]:
    """The episodes that have these values, with their indices. It is an error if there is none."""
    known, any_matched = {"task_id"}, False
    for index, episode in enumerate(episodes):
        facts = {"task_id": episode.task_id, **dict(flatten(episode.metadata))} if where else {}
        known.update(facts)
        if all(key in facts and _equal(facts[key], value) for key, value in where.items()):
            any_matched = True
            yield index, episode
    if where and not any_matched:
        if unknown_keys := [key for key in where if key not in known]:
            raise unknown("metadata field", unknown_keys[0], known)
        raise SaltusError(
            "no episode has " + " and ".join(f"{key} = {value!r}" for key, value in where.items())
        )


def _equal(fact: Any, wanted: Any) -> bool:
    """Compare as text, which is all that a command line gives, except that numbers compare by value."""
    if isinstance(fact, bool):
        return str(fact).lower() == str(wanted).lower()
    if isinstance(fact, int | float):
        with suppress(InvalidOperation):
            return Decimal(str(fact)) == Decimal(str(wanted))
    return str(fact) == str(wanted)
