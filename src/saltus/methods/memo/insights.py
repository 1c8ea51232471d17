"""MEMO's memory: a numbered bank of insights, changed by adding, editing and removing."""

from collections.abc import Sequence
from typing import Annotated, Literal

from pydantic import BaseModel, Field, PositiveInt

from saltus.rollout.forms import Text

CAPACITY, OVERLAP = 50, 0.6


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


def merged(bank: Sequence[str], operations: Sequence[Add | Edit | Remove]) -> tuple[list[str], int]:
    """The new bank, and how many operations named no entry. Numbers are those of the old bank."""
    kept, added, stray = dict(enumerate(bank, 1)), [], 0
    for operation in operations:
        if isinstance(operation, Add):
            added.append(operation.insight)
        elif operation.number not in kept:
            stray += 1
        elif isinstance(operation, Edit):
            kept[operation.number] = operation.insight
        else:
            del kept[operation.number]
    entries = list(kept.values())
    for insight in added:
        if not any(_overlap(insight, entry) > OVERLAP for entry in entries):
            entries.append(insight)
    return entries[-CAPACITY:], stray


def _overlap(one: str, other: str) -> float:
    ours, theirs = set(one.lower().split()), set(other.lower().split())
    return len(ours & theirs) / min(len(ours), len(theirs))
