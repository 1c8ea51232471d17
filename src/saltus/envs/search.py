"""Question answering with a search tool, over the user's documents."""

import threading
from collections.abc import Mapping
from functools import lru_cache, partial
from pathlib import Path
from typing import Any, Literal

from pydantic import PositiveInt

from saltus.envs.answers import excerpt, read_command, score_answer
from saltus.envs.contract import Observation, Outcome, Split
from saltus.envs.taskfiles import QUESTIONS, SplitBy, list_field, read_tasks
from saltus.extras import require
from saltus.logs.datafiles import text_field
from saltus.records import Task
from saltus.retrieval.beir import passage, read_corpus
from saltus.retrieval.choosing import check_choice, index_of
from saltus.retrieval.index import Index
from saltus.retrieval.settings import trained_at

ANSWERS = ("answer", "answers", "golden_answers", "answer_aliases")
_loading = threading.Lock()  # Or each of a batch's episodes would index the corpus for itself.


class Search:
    """Search `corpus`, or else the question's own paragraphs, and then answer."""

    version = "2"
    imports = ("bm25s",)
    instructions = "Find the answer, and give it in a few words. Commands: search WORDS, answer WORDS."
    idle_action = "answer"
    documents: Mapping[str, str]
    index: Index

    def __init__(
        self,
        file: Path,
        test_file: Path | None = None,
        corpus: Path | None = None,
        results: PositiveInt = 3,
        passage_chars: PositiveInt = 1000,
        max_steps: PositiveInt = 5,
        reward: Literal["exact_match", "f1"] = "exact_match",
        retriever: Path | None = None,
        fuse: bool = False,
        split_by: SplitBy = "question",
    ) -> None:
        require("search", "bm25s")
        check_choice(retriever, fuse)
        self.retriever, self.fuse = retriever, fuse
        self.file, self.test_file, self.corpus = file, test_file, corpus
        self.results, self.passage_chars = results, passage_chars
        self.max_steps, self.reward, self.split_by = max_steps, reward, split_by

    def tasks(self, split: Split) -> list[Task]:
        documents = self._library(self.corpus)[0] if self.corpus else None
        read, columns = partial(_question, documents=documents), (*QUESTIONS, *ANSWERS)
        return read_tasks(self.file, self.test_file, split, read, columns=columns, split_by=self.split_by)

    def reset(self, task: Task, seed: int) -> Observation:
        self.question, self.answers = task.data["question"], task.data["answers"]
        self.evidence: list[str] = task.data["evidence"]
        paragraphs = task.data["paragraphs"]
        self.documents, self.index = (
            self._library(self.corpus)
            if self.corpus
            else (paragraphs, index_of(paragraphs, self.retriever, self.fuse))
        )
        self.shown: set[str] = set()
        self.steps = 0
        return self._look(self.question)

    def details(self) -> dict[str, Any]:
        return {"answer": self.answers[0]}

    def step(self, action: str) -> Outcome:
        self.steps += 1
        verb, words = read_command(action, "search", "answer")
        if verb == "answer":
            scores = self._scores(words)
            right = bool(scores["exact_match"])
            verdict = "Right." if right else "Wrong."
            observation = Observation(verdict, state=verdict)
            return Outcome(observation, scores[self.reward], terminated=True, success=right, signals=scores)
        observation = self._look(self._search(words) if words else "Cannot do that.")
        done = self.steps >= self.max_steps
        signals = self._scores("") if done else {}
        return Outcome(observation, truncated=done, success=False, valid=bool(words), signals=signals)

    def expert(self) -> str:
        """Act as an oracle that knows the answer, which shows the format but not how to reason."""
        missing = [self.documents[name] for name in self.evidence if name not in self.shown]
        if self.steps + 1 >= self.max_steps or (self.steps and not missing):
            return f"answer {self.answers[0]}"
        return "search " + " ".join(missing[0].split()[:10] if self.steps else self.question.split())

    def _library(self, corpus: Path) -> tuple[Mapping[str, str], Index]:
        changed = corpus.exists() and corpus.stat().st_mtime_ns, self.retriever and trained_at(self.retriever)
        with _loading:
            return _indexed(corpus, self.retriever, self.fuse, changed)

    def _search(self, query: str) -> str:
        hits = [hit.id for hit in self.index.search(query, self.results)]
        self.shown.update(hits)
        passages = (excerpt(self.documents[name], self.passage_chars) for name in hits)
        return "\n\n".join(passages) or "Nothing found."

    def _scores(self, answer: str) -> dict[str, float]:
        scores = score_answer(answer, self.answers)
        if self.evidence:
            scores["evidence_recall"] = len(self.shown.intersection(self.evidence)) / len(self.evidence)
        return scores

    def _look(self, text: str) -> Observation:
        return Observation(text, state=repr(sorted(self.shown)))


def _question(row: Mapping[str, Any], documents: Mapping[str, str] | None) -> dict[str, Any]:
    if str(row.get("answerable")).lower() == "false":
        raise ValueError("the question is marked unanswerable; take such rows out")
    answers = [text for key in ANSWERS for text in _texts(row, key)]
    if not answers:
        raise KeyError("answer")
    if not (question := text_field(row, *QUESTIONS).strip()) or not all(answers):
        raise ValueError("the question or an answer is blank")
    paragraphs = row.get("paragraphs") or []
    if bool(paragraphs) == (documents is not None):
        raise ValueError("a question needs either its own paragraphs or env.corpus, and not both")
    if not isinstance(paragraphs, list) or not all(isinstance(item, Mapping) for item in paragraphs):
        raise ValueError("paragraphs should be a list of objects, each with a text")
    passages = {str(i): passage(paragraph) for i, paragraph in enumerate(paragraphs)}
    supporting = [str(i) for i, paragraph in enumerate(paragraphs) if paragraph.get("is_supporting")]
    evidence = list(dict.fromkeys(_texts(row, "evidence") + supporting))
    if unknown := [name for name in evidence if name not in (documents or passages)]:
        raise ValueError(f"the evidence {unknown[0]!r:.60} is not the id of a document")
    return {"question": question, "answers": answers, "evidence": evidence, "paragraphs": passages}


def _texts(row: Mapping[str, Any], key: str) -> list[str]:
    """Read a field that holds one text, a list of them, or nothing."""
    values = [row[key]] if key == "answer" and isinstance(row.get(key), str) else list_field(row, key)
    return [" ".join(text_field({key: value}, key).split()) for value in values if value is not None]


@lru_cache(maxsize=4)
def _indexed(
    corpus: Path, retriever: Path | None, fuse: bool, changed: object
) -> tuple[Mapping[str, str], Index]:
    documents = read_corpus(corpus)
    return documents, index_of(documents, retriever, fuse)
