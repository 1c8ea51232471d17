"""The pairs to forget and to keep."""

import logging
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from random import Random
from typing import Any, NamedTuple

from saltus.adapt.unlearning.recipe import Data
from saltus.errors import SaltusError
from saltus.logs.datafiles import read_rows, text_field

log = logging.getLogger("saltus")

QUESTION = ("question", "prompt", "input")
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
    if not (data.forget and data.keep):
        raise SaltusError("give the pairs to forget and those to keep: --forget FILE --keep FILE")
    forget, by_question = read_pairs(data.forget), defaultdict(list)
    unwanted = {(_plain(pair.question), _plain(pair.answer)) for pair in forget}
    for pair in read_pairs(data.keep):
        if (_plain(pair.question), _plain(pair.answer)) in unwanted:
            raise SaltusError(f"{pair.question!r:.80} is to be forgotten and kept; take it out of one file")
        by_question[_plain(pair.question)].append(pair)
    groups = Random(seed).sample(list(by_question.values()), len(by_question))
    if len(groups) <= 2 * (half := max(1, round(data.held_out * len(groups) / 2))):
        raise SaltusError(f"{data.keep} has {len(groups)} questions, too few to hold some out; add more")
    parts = groups[2 * half :], groups[:half], groups[half : 2 * half]
    return Sets(forget, *([pair for group in part for pair in group] for part in parts))


def read_pairs(path: Path) -> list[Pair]:
    if not (rows := list(read_rows(path, _fields, (*QUESTION, *ANSWER)))):
        raise SaltusError(f"{path} has no pairs")
    if unread := {key for _, row, _ in rows for key in row} - {*QUESTION, *ANSWER, *REWORDED, "safe", "id"}:
        log.warning("these columns of %s are not read: %s", path, ", ".join(sorted(unread)))
    return [Pair(**own) for _, _, own in rows]


def _fields(row: Mapping[str, Any]) -> dict[str, str]:
    row = {key: value if value == value else "" for key, value in row.items()}  # NaN is a gap.
    found = {"question": text_field(row, *QUESTION).strip(), "answer": text_field(row, *ANSWER).strip()}
    for name in (name for name, text in found.items() if not text):
        raise ValueError(f"its {name} is blank")
    for names in (REWORDED, ("safe",)):
        if any(row.get(name) is not None for name in names):
            found[names[0]] = text_field(row, *names).strip()
    return found


def _plain(text: str) -> str:
    return " ".join(text.casefold().split())
