"""Small synthetic documents, for a run with no files."""

import random
from functools import cache, lru_cache

from saltus.envs.documents.library import Document
from saltus.envs.documents.pictures import render_text
from saltus.envs.generated import PEOPLE, THINGS
from saltus.records import Task

PAGES, TASKS_DRAWN, IMAGE_SIZE = 6, 1500, 64
KINDS = ("page", "search", "next")
_render_text = lru_cache(maxsize=256)(render_text)


def document_of(texts: list[str]) -> Document:
    return Document(
        "a generated document", tuple(texts), lambda page, size: _render_text(texts[page - 1], size)
    )


@cache
def generated_tasks() -> list[Task]:
    """Generate tasks that each have their own document, so no answer can be known without reading."""
    rng, tasks = random.Random(0), []
    for number in range(TASKS_DRAWN):
        people, things = rng.sample(PEOPLE, PAGES), rng.sample(THINGS, PAGES)
        kind = KINDS[number % len(KINDS)]
        i = rng.randrange(kind == "next", PAGES)
        questions = {
            "page": f"What is on page {i + 1}?",
            "search": f"What does {people[i]} have?",
            "next": f"What is on the page after {people[i - 1]}?",
        }
        texts = [f"{who} has the {thing}." for who, thing in zip(people, things, strict=True)]
        data = {"question": questions[kind], "answers": [things[i]], "evidence_pages": [i + 1]}
        tasks.append(Task(f"{kind}-{number}", {**data, "kind": kind, "document": "", "texts": texts}))
    return tasks
