"""MEMO's memory: a numbered bank of insights, changed by adding, editing and removing."""

from collections.abc import Sequence
from typing import Annotated, Literal

from pydantic import BaseModel, Field, PositiveInt

from saltus.rollout.forms import Text

CAPACITY = 50
MAX_OVERLAP = 0.6
"""An addition that shares more of its words than this with an entry is dropped."""


class Add(BaseModel):
    do: Literal["add"]
    insight: Text


class Edit(BaseModel):
    do: Literal["edit"]
    number: PositiveInt
    insight: Text


class Remove(BaseModel):
    do: Literal["remove"]
    number: PositiveInt


class Operations(BaseModel):
    operations: Annotated[list[Add | Edit | Remove], Field(max_length=12)]


def apply_operations(bank: Sequence[str], operations: Sequence[Add | Edit | Remove]) -> tuple[list[str], int]:
    """Return the new bank, and how many operations named no entry. Numbers are those of the old bank."""
    kept, added, invalid = dict(enumerate(bank, 1)), [], 0
    for operation in operations:
        if isinstance(operation, Add):
            added.append(operation.insight)
        elif operation.number not in kept:
            invalid += 1
        elif isinstance(operation, Edit):
            kept[operation.number] = operation.insight
        else:
            del kept[operation.number]
    entries = list(kept.values())
    for insight in added:
        if not any(_overlap(insight, entry) > MAX_OVERLAP for entry in entries):
            entries.append(insight)
    return entries[-CAPACITY:], invalid


def _overlap(one: str, other: str) -> float:
    words, other_words = set(one.lower().split()), set(other.lower().split())
    return len(words & other_words) / min(len(words), len(other_words))
