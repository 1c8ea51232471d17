"""Small documents of our own, for a run with no files."""

import random
from functools import cache, lru_cache

from saltus.envs.documents.library import Document
from saltus.envs.documents.pictures import drawn
from saltus.envs.generated import PEOPLE, THINGS
from saltus.records import Task

PAGES, TASKS_DRAWN, IMAGE_SIZE = 6, 1500, 64
KINDS = ("page", "search", "next")
_drawn = lru_cache(maxsize=256)(drawn)


def document_of(texts: list[str]) -> Document:
    return Document("a generated document", tuple(texts), lambda page, size: _drawn(texts[page - 1], size))


@cache
def generated_tasks() -> list[Task]:
    """Each has a document to itself, so no answer can be known without reading."""
    draw, tasks = random.Random(0), []
    for number in range(TASKS_DRAWN):
        people, things = draw.sample(PEOPLE, PAGES), draw.sample(THINGS, PAGES)
        kind = KINDS[number % len(KINDS)]
        at = draw.randrange(kind == "next", PAGES)
        questions = {
            "page": f"What is on page {at + 1}?",
            "search": f"What does {people[at]} have?",
            "next": f"What is on the page after {people[at - 1]}?",
        }
        texts = [f"{who} has the {thing}." for who, thing in zip(people, things, strict=True)]
        data = {"question": questions[kind], "answers": [things[at]], "evidence_pages": [at + 1]}
        tasks.append(Task(f"{kind}-{number}", {**data, "kind": kind, "document": "", "texts": texts}))
    return tasks
