"""The `documents` environment, whose actions are search, fetch and answer."""

import logging
import math
import re
from collections.abc import Awaitable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import Field, PositiveInt

from saltus.endpoint import Unavailable
from saltus.envs.answers import excerpt, read_command
from saltus.envs.contract import Observation, Outcome, Split
from saltus.envs.documents import generated, scoring
from saltus.envs.documents.cache import progress
from saltus.envs.documents.library import Document, library_at
from saltus.envs.documents.questions import PosedTask, named_pages, queries, read_questions, read_tests
from saltus.envs.documents.scoring import REFUSAL
from saltus.envs.generated import in_split
from saltus.envs.remote import Judging
from saltus.envs.rewards import Rubric
from saltus.envs.taskfiles import SplitBy
from saltus.errors import SaltusError
from saltus.extras import require
from saltus.files import cache_folder
from saltus.records import Image, Task
from saltus.retrieval.choosing import check_choice

log = logging.getLogger("saltus")

IMAGE_SIZE = 1024
RUBRIC = "10 if the answer given says what one of the references does, in whatever words, and otherwise 0."
_NUMBER = re.compile(r"(-?\d{1,9})\.?")


class Documents:
    """Answer the questions in `file` about the documents in `corpus`, or one `question` about `document`."""

    version = "2"
    imports = ("bm25s",)
    idle_action = f"answer {REFUSAL}"

    def __init__(
        self,
        file: Path | None = None,
        test_file: Path | None = None,
        corpus: Path | None = None,
        document: Path | None = None,
        question: str | None = None,
        show: Literal["text", "image", "both"] = "text",
        fetch: bool = True,
        results: PositiveInt = 3,
        max_steps: Annotated[int, Field(ge=2)] = 6,
        page_chars: PositiveInt = 4000,
        image_size: Annotated[int, Field(ge=16, le=8192)] | None = None,
        cache: Path | None = None,
        judge: Judging | None = None,
        retriever: Path | None = None,
        fuse: bool = False,
        split_by: SplitBy = "question",
    ) -> None:
        check_choice(retriever, fuse)
        self.retriever, self.fuse, self.split_by = retriever, fuse, split_by
        require("search", "bm25s")
        if show != "text":
            require("pdf", "PIL")
        if bool(document) != bool(question and question.strip()):
            raise SaltusError(
                "env.document and env.question go together; a file of questions takes env.corpus"
            )
        if not document and bool(corpus) != bool(file or test_file):
            raise SaltusError(
                "env.corpus goes with questions in env.file or env.test_file; give both or neither"
            )
        self.file, self.test_file, self.source, self.asked = file, test_file, document or corpus, question
        self.show, self.can_fetch, self.results, self.max_steps = show, fetch, results, max_steps
        self.page_chars, self.image_size = page_chars, image_size
        self.cache = cache or cache_folder("documents")
        self.judge = Rubric(RUBRIC, **judge.model_dump()) if judge else None
        self.instructions = (
            f"Find the answer in the document within {max_steps} turns, and give it in a few words. "
            f"Commands: search WORDS, {'fetch PAGE_NUMBER, ' * fetch}answer WORDS, answer {REFUSAL}."
        )
        self._questions: list[PosedTask] | None = None

    def preload(self) -> None:
        """Read, check, index and render every document that the questions are about."""
        self._questions = []
        if not self.source:
            return
        library = library_at(self.source, self.cache, afresh=True)
        if self.asked:  # One episode sees few pages, so they are rendered as it goes.
            self._make_ready([library[""]], render=False)
            return
        tests = read_tests(self.test_file, library) if self.test_file else []
        others = read_questions(self.file, library, tests, self.split_by) if self.file else []
        self._questions = [*others, *tests]
        if faults := [posed.fault for posed in self._questions if posed.fault]:
            log.warning(
                "questions whose evidence is unknown: %d. They are not trained on, and count in no evidence "
                "measure. The first: %s",
                *(len(faults), faults[0]),
            )
        self._make_ready(list({posed.document.name: posed.document for posed in self._questions}.values()))

    def _make_ready(self, documents: Sequence[Document], render: bool = True) -> None:
        for document in documents:
            if not any(document.texts) and (self.show == "text" or not self.can_fetch):
                raise SaltusError(
                    f"{document.name} has no text, as with a scan; add text by OCR, or set env.show=image "
                    "and env.fetch=true, so that its pages can be fetched though not searched"
                )
        pages = [
            (document, number, text)
            for document in documents
            for number, text in enumerate(document.texts, 1)
        ]
        if blank := [(document.name, number) for document, number, text in pages if not text]:
            log.warning(
                "pages with no text, which no search finds: %d. The first: %s, page %d", len(blank), *blank[0]
            )
        cut = [(document.name, number) for document, number, text in pages if len(text) > self.page_chars]
        if cut and self.show == "text":
            log.warning(
                "pages longer than env.page_chars, whose end is never shown: %d. The first: %s, page %d",
                *(len(cut), *cut[0]),
            )
        for document in progress(documents, "Indexing documents"):
            document.index(self.retriever, self.fuse)
        if render and self.show != "text":
            for document, number, _ in progress(pages, "Rendering pages"):
                document.picture(number, self.image_size or IMAGE_SIZE)

    def request(self) -> Task | None:
        unknown = {"answers": [], "document": "", "evidence_pages": [], "kind": ""}
        return Task("question", {"question": self.asked, **unknown}) if self.asked else None

    def tasks(self, split: Split) -> list[Task]:
        if not (self.file or (split == "test" and self.test_file)):
            return in_split(generated.generated_tasks(), split)
        if self._questions is None:
            self.preload()
        listed = (posed for posed in self._questions or () if posed.split == split)
        return [posed.task for posed in listed if split != "train" or not posed.fault]

    def reset(self, task: Task, seed: int) -> Observation:
        self.data = data = task.data
        if self.source and "texts" not in data:
            self.document, size = library_at(self.source, self.cache)[data["document"]], IMAGE_SIZE
        else:
            self.document, size = generated.document_of(data["texts"]), generated.IMAGE_SIZE
        self.size, self.count = self.image_size or size, len(self.document.texts)
        self.evidence: set[int] = set(data["evidence_pages"])
        self.seen: dict[int, None] = {}  # In the order of reading.
        self.searched: list[str] = []
        self.answer, self.steps = "", 0
        return self._look(
            [], f"The document has {self.count} page{'s' * (self.count > 1)}. {data['question']}"
        )

    def details(self) -> dict[str, Any]:
        known = {key: self.data[key] for key in ("document", "evidence_pages", "kind")}
        return known | ({"answer": self.data["answers"][0]} if self.data["answers"] else {})

    def step(self, action: str) -> Outcome | Awaitable[Outcome]:
        self.steps += 1
        verb, words = read_command(action, "search", "fetch", "answer")
        number = _NUMBER.fullmatch(words) if verb == "fetch" and self.can_fetch else None
        if not words or (verb == "fetch" and not number):
            return self._end(f"No answer: {action!r:.200} is not a command.", scoring.MALFORMED, valid=False)
        if verb == "answer":
            return self._answer(words)
        if self.steps >= self.max_steps:
            last = self._end(f"No answer within {self.max_steps} turns.", scoring.MALFORMED)
            return replace(last, terminated=False, truncated=True)
        return self._fetch(int(number[1])) if number else self._search(words)

    def _signals(self) -> dict[str, float]:
        """Compute the episode's metrics as if it ended now."""
        signals = scoring.reading_scores(self.seen.keys(), self.evidence)
        if references := self.data["answers"]:
            signals |= scoring.answer_scores(self.answer, references)
            if self.judge:
                signals["judged"] = signals["exact_match"]
        return signals

    def expert(self) -> str:
        """Return the next action of an oracle that knows the evidence, but acts only as a reader could."""
        missing, moves = sorted(self.evidence - self.seen.keys()), list[str]()
        named = [page for page in named_pages(self.data["question"]) if 1 <= page <= self.count]
        if missing or not self.steps:
            fetches = [page for page in named if page not in self.seen]
            fetches += [page for page in missing if page - 1 in self.seen or page + 1 in self.seen]
            moves += [f"fetch {page}" for page in fetches if self.can_fetch]
            moves += [
                f"search {query}" for query in queries(self.data["question"]) if query not in self.searched
            ]
        if moves and self.steps + 1 < self.max_steps:
            return moves[0]
        return f"answer {(self.data['answers'] or [REFUSAL])[0]}"

    def _search(self, query: str) -> Outcome:
        self.searched.append(query)
        index = self.document.index(self.retriever, self.fuse)
        pages = [int(hit.id) for hit in index.search(query, self.results)]
        reward = scoring.search_reward(pages, self.evidence, self.seen.keys())
        return Outcome(self._look(pages, "Nothing found."), reward, success=False)

    def _fetch(self, page: int) -> Outcome:
        exists = 1 <= page <= self.count
        reward = scoring.fetch_reward(page if exists else None, self.evidence, self.seen.keys())
        observation = self._look(
            [page] * exists, f"There is no page {page}. The pages go from 1 to {self.count}."
        )
        return Outcome(observation, reward, success=False, valid=exists)

    def _answer(self, words: str) -> Outcome | Awaitable[Outcome]:
        self.answer, references = words, self.data["answers"]
        last = self._end(f"Answer: {words}", scoring.answer_reward(words, references) if references else 0.0)
        if not self.judge or not references or last.success:
            return last
        if scoring.is_refusal(words) or REFUSAL in references:  # No judge is needed to tell.
            agrees = scoring.is_refusal(words) == (REFUSAL in references)
            return replace(last, signals={**last.signals, "judged": float(agrees)})
        return self._judged(last, self.judge)

    async def _judged(self, last: Outcome, judge: Rubric) -> Outcome:
        references = [f"Reference: {answer}" for answer in self.data["answers"]]
        work = "\n".join([f"Question: {self.data['question']}", *references, f"Answer given: {self.answer}"])
        try:
            verdict = float(await judge(work) > 0.5)
        except Unavailable as outage:  # The reward does not depend on it, so the episode still counts.
            log.warning("an answer is left out of the judged accuracy: %s", outage)
            verdict = math.nan
        return replace(last, signals={**last.signals, "judged": verdict})

    def _end(self, message: str, reward: float, valid: bool = True) -> Outcome:
        signals, message = self._signals(), "".join(c if c.isprintable() else " " for c in message)
        right = bool(signals.get("exact_match"))
        visited = ", ".join(map(str, self.seen)) or "none"
        observation = Observation(f"{message}\nPages visited: {visited}", state=f"over, with {reward:.3f}")
        return Outcome(observation, reward, terminated=True, success=right, valid=valid, signals=signals)

    def _look(self, pages: Sequence[int], fallback: str) -> Observation:
        self.seen |= dict.fromkeys(pages)
        parts: list[str | Image] = []
        for number in pages:
            text = excerpt(self.document.texts[number - 1], self.page_chars)
            head = "\n\n" * bool(parts) + f"Page {number} of {self.count}:"
            parts.append(head if self.show == "image" else f"{head} {text}")
            if self.show != "text":
                parts.append(Image(self.document.picture(number, self.size)))
        content = "".join(map(str, parts)) if self.show == "text" else tuple(parts)
        return Observation(content or fallback, state=repr(sorted(self.seen)))
