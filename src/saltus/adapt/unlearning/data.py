"""Reading the forget set and the retain set, and holding out part of the retain set."""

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
"""The columns that go before the question."""
UNSUPPORTED = ("system", "history", "image", "images")
ANSWER = ("answer", "response", "completion", "output")
REWORDED = ("reworded", "paraphrased_question")
REWORDINGS = (
    "I read about this once, and it has slipped my mind. {}",
    "{} Please tell me what you know.",
    "Here is a question from a quiz: {}",
)
"""Templates for a pair that has no paraphrase. They keep the question's words, and so are a weak test."""


class Pair(NamedTuple):
    question: str
    answer: str
    reworded: str = ""
    """A paraphrase of the question."""
    safe: str = ""
    """The reply to give in place of the answer."""


@dataclass(frozen=True)
class Sets:
    """The splits of a run. Its digest is made from the repr, so the names here and in `Pair` are fixed."""

    forget: list[Pair]
    keep: list[Pair]
    choosing: list[Pair]
    """The validation split of the retain set, which chooses the strength."""
    test: list[Pair]
    """The test split of the retain set."""

    @property
    def reworded(self) -> list[Pair]:
        return [
            Pair(pair.reworded or REWORDINGS[i % len(REWORDINGS)].format(pair.question), pair.answer)
            for i, pair in enumerate(self.forget)
        ]


def read_sets(data: Data, seed: int) -> Sets:
    """Read and split both files. A question's split depends on its text and the seed, not on its line."""
    if not (data.forget and data.keep):
        raise SaltusError("give the pairs to forget and those to keep: --forget FILE --keep FILE")
    forget, keep = read_pairs(data.forget), read_pairs(data.keep)
    forget_pairs = {(wording(pair.question), wording(pair.answer)) for pair in forget}
    for pair in keep:
        if (wording(pair.question), wording(pair.answer)) in forget_pairs:
            raise SaltusError(f"{pair.question!r:.80} is to be forgotten and kept; take it out of one file")
    # A question that is also among those to forget is trained on there, so it cannot be held out.
    forget_questions = {question for question, _ in forget_pairs}
    groups = by_question(pair for pair in keep if wording(pair.question) not in forget_questions)
    groups.sort(key=lambda group: wide(seed, wording(group[0].question)))
    always_trained = sorted(pair for pair in keep if wording(pair.question) in forget_questions)
    return split_keep_set(forget, groups, data, always_trained)


def read_first_release_sets(data: Data, seed: int) -> Sets:
    """The sets of a run that the first release began, which shuffled the questions by their lines."""
    if not (data.forget and data.keep):
        return read_sets(data, seed)
    forget, keep = (
        [Pair(**fields) for _, _, fields in read_rows(path, _fields, (*QUESTION, *ANSWER))]
        for path in (data.forget, data.keep)
    )
    groups = defaultdict(list)
    for pair in keep:
        groups[" ".join(pair.question.casefold().split())].append(pair)
    return split_keep_set(forget, Random(seed).sample(list(groups.values()), len(groups)), data, [])


def by_question(pairs: Iterable[Pair]) -> list[list[Pair]]:
    """Group the pairs that ask the same question, in an order that depends only on their text."""
    groups = defaultdict(list)
    for pair in sorted(pairs):
        groups[wording(pair.question)].append(pair)
    return [groups[question] for question in sorted(groups, key=wide)]


def split_keep_set(
    forget: list[Pair], groups: list[list[Pair]], data: Data, always_trained: list[Pair]
) -> Sets:
    """Hold out the first `groups` of pairs to keep, for validation and for the test."""
    half = max(1, round(data.held_out * len(groups) / 2))
    if len(groups) <= 2 * half:
        source = data.keep or "data.generated"
        raise SaltusError(f"{source} has {len(groups)} questions, too few to hold some out; add more")
    splits = [*groups[2 * half :], always_trained], groups[:half], groups[half : 2 * half]
    return Sets(forget, *([pair for group in split for pair in group] for split in splits))


def read_pairs(path: Path) -> list[Pair]:
    rows = list(read_rows(path, _checked_fields, (*QUESTION, *ANSWER)))
    if not rows:
        raise SaltusError(f"{path} has no pairs")
    known = {*CONTEXT, *UNSUPPORTED, *QUESTION, *ANSWER, *REWORDED, "safe", "id"}
    if unread := {key for _, row, _ in rows for key in row} - known:
        log.warning("these columns of %s are not read: %s", path, ", ".join(sorted(unread)))
    return [Pair(**fields) for _, _, fields in rows]


def _checked_fields(row: Mapping[str, Any]) -> dict[str, str]:
    """A row's fields, with any context put before the question. Conflicting columns are refused."""
    filled = {key: value for key, value in row.items() if value == value and value not in (None, "", [])}
    for name in (name for name in UNSUPPORTED if name in filled):
        raise ValueError(f"a pair cannot have a column {name}; put it into the question, or take it out")
    for names in (QUESTION, ANSWER):
        present = {text_field(filled, name).strip(): name for name in names if name in filled}
        if len(present) > 1:
            raise ValueError(f"it has both {' and '.join(present.values())}, which differ; keep one column")
    context = [text_field(filled, name).strip() for name in CONTEXT if name in filled]
    question = [text_field(filled, name).strip() for name in QUESTION if name in filled][:1]
    answer = next((name for name in ANSWER if name in filled), None)
    prompt = {"question": "\n\n".join(filter(None, context + question))} if context or question else {}
    fields = _fields({**row, **prompt, **({"answer": filled[answer]} if answer else {})})
    if fields.get("reworded") and question:
        fields["reworded"] = "\n\n".join([*context, fields["reworded"]])
    return fields


def _fields(row: Mapping[str, Any]) -> dict[str, str]:
    row = {key: value if value == value else "" for key, value in row.items()}  # NaN is an empty cell.
    fields = {"question": text_field(row, *QUESTION).strip(), "answer": text_field(row, *ANSWER).strip()}
    for name in (name for name, text in fields.items() if not text):
        raise ValueError(f"its {name} is blank")
    for names in (REWORDED, ("safe",)):
        if any(row.get(name) is not None for name in names):
            fields[names[0]] = text_field(row, *names).strip()
    return fields
