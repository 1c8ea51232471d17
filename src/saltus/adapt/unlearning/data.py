"""The pairs to forget and to keep."""

import logging
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from random import Random
from typing import Any, NamedTuple

from saltus.adapt.unlearning.recipe import Data
from saltus.errors import SaltusError
from saltus.logs.datafiles import read_rows, text_field
from saltus.retrieval.wording import wording
from saltus.seeds import wide

log = logging.getLogger("saltus")

QUESTION = ("question", "prompt", "input")
CONTEXT = ("instruction", "context")
"""These go before the question."""
UNSUPPORTED = ("system", "history", "image", "images")
ANSWER = ("answer", "response", "completion", "output")
REWORDED = ("reworded", "paraphrased_question")
WORDINGS = (
    "I read about this once, and it has slipped my mind. {}",
    "{} Please tell me what you know.",
    "Here is a question from a quiz: {}",
)
"""For a pair that brings no rewording. They leave the question's own words, and so are a weak test."""


class Pair(NamedTuple):
    question: str
    answer: str
    reworded: str = ""
    safe: str = ""
    """What to reply instead."""


@dataclass(frozen=True)
class Sets:
    forget: list[Pair]
    keep: list[Pair]
    choosing: list[Pair]
    test: list[Pair]
    """The last two are to be kept too, and are never trained on."""

    @property
    def reworded(self) -> list[Pair]:
        return [
            Pair(pair.reworded or WORDINGS[at % len(WORDINGS)].format(pair.question), pair.answer)
            for at, pair in enumerate(self.forget)
        ]


def read_sets(data: Data, seed: int) -> Sets:
    """A question's set depends on its wording and the seed, and not on its place in the file."""
    if not (data.forget and data.keep):
        raise SaltusError("give the pairs to forget and those to keep: --forget FILE --keep FILE")
    forget, keep = read_pairs(data.forget), read_pairs(data.keep)
    unwanted = {(wording(pair.question), wording(pair.answer)) for pair in forget}
    for pair in keep:
        if (wording(pair.question), wording(pair.answer)) in unwanted:
            raise SaltusError(f"{pair.question!r:.80} is to be forgotten and kept; take it out of one file")
    # A question that is also among those to forget is trained on there, so it cannot be held out.
    asked = {question for question, _ in unwanted}
    groups = by_question(pair for pair in keep if wording(pair.question) not in asked)
    groups.sort(key=lambda group: wide(seed, wording(group[0].question)))
    return _parted(forget, groups, data, sorted(pair for pair in keep if wording(pair.question) in asked))


def read_first_release_sets(data: Data, seed: int) -> Sets:
    """The sets of a run that the first release began, which shuffled the questions by their lines."""
    if not (data.forget and data.keep):
        return read_sets(data, seed)
    forget, keep = (
        [Pair(**own) for _, _, own in read_rows(path, _fields, (*QUESTION, *ANSWER))]
        for path in (data.forget, data.keep)
    )
    groups = defaultdict(list)
    for pair in keep:
        groups[" ".join(pair.question.casefold().split())].append(pair)
    return _parted(forget, Random(seed).sample(list(groups.values()), len(groups)), data, [])


def by_question(pairs: Iterable[Pair]) -> list[list[Pair]]:
    """The pairs that ask the same, in an order that depends only on their text."""
    groups = defaultdict(list)
    for pair in sorted(pairs):
        groups[wording(pair.question)].append(pair)
    return [groups[question] for question in sorted(groups, key=wide)]


def _parted(forget: list[Pair], groups: list[list[Pair]], data: Data, trained: list[Pair]) -> Sets:
    if len(groups) <= 2 * (half := max(1, round(data.held_out * len(groups) / 2))):
        raise SaltusError(f"{data.keep} has {len(groups)} questions, too few to hold some out; add more")
    parts = [*groups[2 * half :], trained], groups[:half], groups[half : 2 * half]
    return Sets(forget, *([pair for group in part for pair in group] for part in parts))


def read_pairs(path: Path) -> list[Pair]:
    if not (rows := list(read_rows(path, _whole_fields, (*QUESTION, *ANSWER)))):
        raise SaltusError(f"{path} has no pairs")
    known = {*CONTEXT, *UNSUPPORTED, *QUESTION, *ANSWER, *REWORDED, "safe", "id"}
    if unread := {key for _, row, _ in rows for key in row} - known:
        log.warning("these columns of %s are not read: %s", path, ", ".join(sorted(unread)))
    return [Pair(**own) for _, _, own in rows]


def _whole_fields(row: Mapping[str, Any]) -> dict[str, str]:
    """No part of the prompt is left out, and no column is preferred to another that says something else."""
    given = {key: value for key, value in row.items() if value == value and value not in (None, "", [])}
    for name in (name for name in UNSUPPORTED if name in given):
        raise ValueError(f"a pair cannot have a column {name}; put it into the question, or take it out")
    for names in (QUESTION, ANSWER):
        present = {text_field(given, name).strip(): name for name in names if name in given}
        if len(present) > 1:
            raise ValueError(f"it has both {' and '.join(present.values())}, which differ; keep one column")
    before = [text_field(given, name).strip() for name in CONTEXT if name in given]
    asked = [text_field(given, name).strip() for name in QUESTION if name in given][:1]
    answer = next((name for name in ANSWER if name in given), None)
    whole = {"question": "\n\n".join(filter(None, before + asked))} if before or asked else {}
    found = _fields({**row, **whole, **({"answer": given[answer]} if answer else {})})
    if found.get("reworded") and asked:
        found["reworded"] = "\n\n".join([*before, found["reworded"]])
    return found


def _fields(row: Mapping[str, Any]) -> dict[str, str]:
    row = {key: value if value == value else "" for key, value in row.items()}  # NaN is a gap.
    found = {"question": text_field(row, *QUESTION).strip(), "answer": text_field(row, *ANSWER).strip()}
    for name in (name for name, text in found.items() if not text):
        raise ValueError(f"its {name} is blank")
    for names in (REWORDED, ("safe",)):
        if any(row.get(name) is not None for name in names):
            found[names[0]] = text_field(row, *names).strip()
    return found
