"""Reads questions in Saltus's format, or as the ALDEN, MMLongBench-Doc and BEIR data sets have them."""

import json
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from saltus.envs.common import key_of
from saltus.envs.contract import Split
from saltus.envs.documents.cache import progress
from saltus.envs.documents.library import Document, Library, whole_number, with_metadata
from saltus.envs.documents.scoring import REFUSAL, is_refusal
from saltus.envs.taskfiles import Entry, SplitBy, assign_splits, list_field, normalized, stated_split
from saltus.errors import SaltusError
from saltus.logs.datafiles import read_rows, text_field
from saltus.records import Task
from saltus.seeds import wide

QUESTION = ("question", "problem", "query", "text")
_PAGES = re.compile(r"(?i)\b(?:pages?|slides?|pp?\.) ?(\d+(?:(?:, ?|,? and | to | ?- ?)\d+)*)")
_STOP_WORDS = re.compile(
    "(?i)what|which|who|whom|whose|when|where|why|how|do|does|did|is|are|was|were|will|has|have|had"
    "|a|an|the|of|on|in|to|and|after|before|pages?"
)


class PosedTask(NamedTuple):
    """A question with its split and its document."""

    task: Task
    """The task, whose data are `question`, `answers`, `document`, `evidence_pages` and `kind`."""
    split: Split
    document: Document
    fault: str | None
    """The reason why an answerable question has no evidence pages, if it has none."""
    entry: Entry


def read_questions(
    path: Path, library: Library, tests: Sequence[PosedTask] = (), split_by: SplitBy = "question"
) -> list[PosedTask]:
    """Read a file's questions with their splits, without any that would leak a held-out one or `tests`."""
    questions = read_tests(path, library)
    entries = [posed.entry for posed in questions]
    splits = assign_splits(path, entries, [posed.entry for posed in tests], split_by)
    return [posed._replace(split=split) for posed, split in zip(questions, splits, strict=True) if split]


def read_tests(path: Path, library: Library) -> list[PosedTask]:
    """Read all of a file's questions as the test split."""
    questions, ids = [], Counter[str]()
    digests: dict[str, str] = {}
    rows = list(read_rows(path, _fields, (*QUESTION, "answer", "answers", "document", "doc_id")))
    for place, _, row in progress(rows, f"Finding the documents of {path.name}"):
        data = dict(row["data"])
        try:
            document = library[data["document"]]
        except SaltusError as error:
            raise SaltusError(f"{place}: {error}") from None
        count, pages, fault = len(document.texts), data["evidence_pages"], None
        if row["length"] not in (None, count):
            raise SaltusError(
                f"{place}: doc_length is {row['length']}, but {document.name} has {count} pages"
            )
        if outside := [page for page in pages if not 1 <= page <= count]:
            fault = f"{place} has the evidence page {outside[0]}, and the pages go from 1 to {count}"
            data["evidence_pages"] = []
        elif not pages and data["answers"] != [REFUSAL]:
            fault = f"{place} has no evidence_pages"
        name = row["id"] or f"{wide(row['content']):016x}"
        ids[name] += 1
        if row["id"] and ids[name] > 1:
            raise SaltusError(f"{place} repeats the id {name!r}")
        task = Task(name if ids[name] == 1 else f"{name}-{ids[name]}", data)  # Benchmarks repeat questions.
        # A copy under another name is the same document. A scan has no text.
        if document.name not in digests:
            digests[document.name] = key_of(document.texts if any(document.texts) else document.name)
        asked = normalized([digests[document.name], data["question"]])
        questions.append(
            PosedTask(task, "test", document, fault, Entry(task, asked, row["split"], row["content"]))
        )
    if not questions:
        raise SaltusError(f"{path} has no questions")
    return questions


def _fields(row: Mapping[str, Any]) -> dict[str, Any]:
    row = with_metadata(row)
    if not (question := " ".join(text_field(row, *QUESTION).split())):
        raise ValueError("the question is blank")
    answers = _answers(row)
    pages = {whole_number(page) for page in list_field(row, "evidence_pages")}
    pages |= {whole_number(index) + 1 for index in list_field(row, "answer_page_idx")}  # ALDEN counts from 0.
    data = {
        "question": question,
        "answers": answers,
        "document": _optional(row, "document", "doc_id"),
        "evidence_pages": [] if answers == [REFUSAL] else sorted(pages),
        "kind": _optional(row, "kind", "doc_type"),
    }
    length = whole_number(row["doc_length"]) if _optional(row, "doc_length") else None
    name = _optional(row, "id", "_id", "task_id")
    split, content = stated_split(row), json.dumps([data["document"], question])
    return {"data": data, "id": name, "content": content, "split": split, "length": length}


def _answers(row: Mapping[str, Any]) -> list[str]:
    given: list[Any]
    if str(row.get("answerable")).lower() == "false":
        return [REFUSAL]
    if row.get("answer_format") == "List":  # MMLongBench-Doc's, where all the items make up one answer.
        given = [", ".join(map(str, list_field(row, "answer"))) or ("none" if row.get("answer") else "")]
    else:
        given = row["answer"] if isinstance(row.get("answer"), list) else [row.get("answer")]
    given = [*given, *list_field(row, "answers"), *list_field(row, "answer_aliases")]
    answers = [" ".join(_optional({"answer": answer}, "answer").split()) for answer in given]
    if not (answers := list(dict.fromkeys(filter(None, answers)))):
        raise ValueError(f"it has no answer; give one, or {REFUSAL!r}")
    return [answer for answer in answers if not is_refusal(answer)] or [REFUSAL]


def _optional(row: Mapping[str, Any], *names: str) -> str:
    return text_field(row, *names).strip() if any(row.get(name) is not None for name in names) else ""


def named_pages(question: str) -> list[int]:
    """List the page numbers that a question mentions. A range gives its two ends."""
    return [int(number) for mention in _PAGES.findall(question) for number in re.findall(r"\d{1,9}", mention)]


def queries(question: str) -> list[str]:
    """List search queries to try in turn: the question without stop words, and then its longer words."""
    words = re.findall(r"\w+(?:'\w+)?", question)
    words = [word for word in words if not _STOP_WORDS.fullmatch(word)] or question.split()
    longer = sorted(words, key=len, reverse=True)[: (len(words) + 1) // 2]
    return list(dict.fromkeys([" ".join(words), " ".join(word for word in words if word in longer)]))
