"""FairytaleQA as documents that a small model can read, for navigation.py."""

import re
from collections import defaultdict
from functools import cache
from pathlib import Path
from random import Random

from records import read_lines

from saltus import Task
from saltus.envs.contract import Observation, Split
from saltus.envs.documents.env import Documents
from saltus.envs.documents.generated import document_of
from saltus.envs.documents.questions import named_pages, queries

PAGE_CHARS, ANSWER_WORDS = 250, 4


class ShortPages(Documents):
    """Each section of a story is cut to a window, which on the evidence page holds the answer word for word.

    A question that a search for its own words would miss names its page. The teacher searches or fetches at
    random, so that reward has to teach when to do which.
    """

    def __init__(self, folder: Path, fetch: bool = True) -> None:
        super().__init__(fetch=fetch, results=1, max_steps=3)
        self.folder = folder

    def tasks(self, split: Split) -> list[Task]:
        return _tasks(self.folder)[split]

    def reset(self, task: Task, seed: int) -> Observation:
        self.rng = Random(seed)
        return super().reset(task, seed)

    def expert(self) -> str:
        question = self.data["question"]
        if self.evidence <= self.seen.keys():
            return f"answer {self.data['answers'][0]}"
        if self.seen and self.steps + 1 == self.max_steps:  # A guess from the page, so none from memory.
            words = self.document.texts[list(self.seen)[-1] - 1].split()
            return f"answer {self.rng.choice(words)}"
        if self.can_fetch and self.rng.random() < 0.5:
            return f"fetch {[*named_pages(question), self.rng.randint(1, self.count)][0]}"
        return f"search {self.rng.choice(queries(question.rpartition('. ')[2]))}"


def _window(text: str, start: int, end: int, rng: Random) -> str:
    """Cut whole words around `text[start:end]`."""
    left = max(0, min(start - rng.randint(0, PAGE_CHARS - (end - start)), len(text) - PAGE_CHARS))
    return text[text.rfind(" ", 0, left + 1) + 1 : f"{text} ".find(" ", min(left + PAGE_CHARS, len(text)))]


@cache
def _tasks(folder: Path) -> dict[str, list[Task]]:
    stories, tasks = defaultdict(list), defaultdict(list)
    for row in sorted(read_lines(folder / "corpus.jsonl"), key=lambda row: row["metadata"]["page"]):
        stories[row["metadata"]["doc_id"]].append(row["text"])
    for row in read_lines(folder / "queries.jsonl"):
        known, rng = row["metadata"], Random(row["text"])
        (page, *more), pages = known["evidence_pages"], stories[known["doc_id"]]
        short = [answer.strip(" .") for answer in known["answers"] if len(answer.split()) <= ANSWER_WORDS]
        found = (re.search(rf"(?i)\b{re.escape(answer)}\b", pages[page - 1]) for answer in short if answer)
        if more or not (answer := next(filter(None, found), None)):
            continue
        texts = [_window(text, at := rng.randrange(len(text)), at, rng) for text in pages]
        texts[page - 1] = _window(pages[page - 1], *answer.span(), rng)
        hits = document_of(texts).index().search(queries(row["text"])[0], 1)
        is_named = [hit.id for hit in hits] != [str(page)]
        data = {"question": f"See page {page}. " * is_named + row["text"], "answers": [answer[0], *short]}
        data |= {"evidence_pages": [page], "kind": "page" if is_named else "search", "texts": texts}
        split = {"dev": "validation", "val": "validation"}.get(known["split"], known["split"])
        tasks[split].append(Task(row["_id"], data | {"document": known["doc_id"]}))
    return tasks
