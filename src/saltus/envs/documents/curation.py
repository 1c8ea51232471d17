"""Curates questions that need navigation: drops those that do not, and rewrites some to refer to pages."""

import logging
import re
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from random import Random
from typing import Any

from saltus.envs.documents.cache import progress
from saltus.envs.documents.questions import PosedTask, named_pages
from saltus.envs.documents.scoring import REFUSAL, answer_scores
from saltus.seeds import wide

log = logging.getLogger("saltus")

Model = Callable[[Sequence[str]], Sequence[str | None]]
"""A function from prompts to replies, with `None` for a reply that could not be read."""

KNOWN_F1 = 0.8
GUESS = "Answer in a few words, from what you know: {question}"
REWORD = (
    "Reword this question about a document so that it says where to look: {pages}. "
    "Keep its meaning, and do not answer it.\n{question}"
)


@dataclass
class Curated:
    rows: list[dict[str, Any]] = field(default_factory=list)
    dropped: Counter[str] = field(default_factory=Counter)
    rewritten: Counter[str] = field(default_factory=Counter)


def curated(
    questions: Sequence[PosedTask], min_pages: int, top: int, share: float, seed: int, model: Model | None
) -> Curated:
    result, asked = Curated(), set[tuple[str, str]]()
    if top and (
        scans := sorted({posed.document.name for posed in questions if not any(posed.document.texts)})
    ):
        log.warning(
            "documents with no text, whose questions no search can check: %d. The first: %s",
            *(len(scans), scans[0]),
        )
    for posed in progress(questions, "Checking questions"):
        key = posed.document.name, posed.task.data["question"].lower()
        if reason := _why_drop(posed, min_pages, top) or ("repeated" if key in asked else None):
            result.dropped[reason] += 1
        else:
            asked.add(key)
            result.rows.append({"id": posed.task.id, **posed.task.data, "split": posed.split})
    if model:
        answerable = [row for row in result.rows if row["evidence_pages"]]
        guesses = zip(answerable, model([GUESS.format(**row) for row in answerable]), strict=True)
        known = {
            row["id"]
            for row, guess in guesses
            if answer_scores(guess or "", row["answers"])["f1"] >= KNOWN_F1
        }
        result.dropped["answered_without_document"] = len(known)
        result.rows = [row for row in result.rows if row["id"] not in known]
    plain = [row for row in result.rows if row["evidence_pages"] and not named_pages(row["question"])]
    chosen = Random(wide(seed)).sample(plain, round(share * len(plain)))
    prompts = [REWORD.format(pages=_pages(row), **row) for row in chosen]
    for row, wording in zip(chosen, model(prompts) if model else [None] * len(chosen), strict=True):
        wording = " ".join((wording or "").split())
        is_usable = sorted(set(named_pages(wording))) == row["evidence_pages"] and not _gives_away(
            wording, row
        )
        row["question"] = wording if is_usable else f"See {_pages(row)}. {row['question']}"
        row["kind"] = "page"
        result.rewritten["by_model" if is_usable else "by_rule"] += 1
    return result


def _why_drop(posed: PosedTask, min_pages: int, top: int) -> str | None:
    data = posed.task.data
    if posed.fault:
        return "evidence_unknown"
    if len(posed.document.texts) < min_pages:
        return "short_document"
    if data["answers"] == [REFUSAL]:
        return None
    if _gives_away(data["question"], data):
        return "answer_in_question"
    if top and not named_pages(data["question"]):
        retrieved = {int(hit.id) for hit in posed.document.index().search(data["question"], top)}
        return "found_at_once" if retrieved.issuperset(data["evidence_pages"]) else None
    return None


def _gives_away(question: str, row: Any) -> bool:
    """Tell whether a question leaks its answer. A choice, as in "red or blue?", or a page number does not."""

    def words(text: str) -> str:
        return " ".join(["", *re.findall(r"\w+", text.lower()), ""])

    asked, pages = words(question), list(map(str, named_pages(question)))
    return " or " not in asked and any(
        words(answer) in asked for answer in row["answers"] if answer not in pages and words(answer).strip()
    )


def _pages(row: dict[str, Any]) -> str:
    *first, last = map(str, row["evidence_pages"])
    return f"pages {', '.join(first)} and {last}" if first else f"page {last}"
