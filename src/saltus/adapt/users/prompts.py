"""A user's prompts: their profile, items from their history, and the task, in that order."""

from collections.abc import Iterator, Sequence
from functools import cached_property
from random import Random

from saltus.adapt.users.recipe import Prompt
from saltus.adapt.users.records import Item, User
from saltus.adapt.users.tasks import UserTask
from saltus.engine.template import Template
from saltus.retrieval.lexical import BM25
from saltus.seeds import wide

FREE = "Write something, as you would."
"""The prompt of an item that has no input."""


class Prompter:
    """The index of the history is made when it is needed, and is never stored."""

    def __init__(self, user: User, task: UserTask, settings: Prompt, template: Template) -> None:
        self.user, self.task, self.settings, self._template = user, task, settings, template
        self.instruction = task.instruction if settings.instruction is None else settings.instruction

    def ask(self, text: str, retrieved: int, profile: bool, before: int | None = None) -> str:
        """With `before`, only what is older than that item of the history can be retrieved."""
        task = _lines(self.instruction, text) if text else FREE
        return _lines(self.context(text, retrieved, profile, before), task)

    def context(self, text: str, retrieved: int, profile: bool, before: int | None = None) -> str:
        parts = [f"About the user: {self.user.profile}"] if profile and self.user.profile else []
        for item in self._like(text, retrieved, before):
            asked = f"Earlier input: {self._excerpt(item.input)}\n" if item.input else ""
            parts.append(f"{asked}The user's output: {self._excerpt(item.output)}")
        return "".join(part + "\n\n" for part in parts).removesuffix("\n")

    def examples(self, seed: int, queries: bool = False) -> Iterator[tuple[str, str]]:
        """A prompt and its answer for each item of the history, or else for each query."""
        settings = self.settings
        for at, item in enumerate(self.user.queries if queries else self.user.history):
            draw = Random(wide(seed, self.user.id, at))
            retrieves, profile = (not settings.mixed or draw.random() < 0.5 for _ in range(2))
            if not item.input:
                prompt = FREE
            elif self.task.past and not queries:
                prompt = _lines(self.task.past, item.input)
            else:
                prompt = self.ask(
                    item.input, settings.retrieved * retrieves, profile, None if queries else at
                )
            yield prompt, item.output

    def _excerpt(self, text: str) -> str:
        if len(text.encode(errors="replace")) <= (most := self.settings.field_tokens):
            return text
        tokenizer = self._template.tokenizer  # Not through the template, which would keep the text.
        ids = tokenizer.encode(
            text.encode(errors="replace").decode(), add_special_tokens=False, verbose=False
        )
        return text if len(ids) <= most else str(tokenizer.decode(ids[:most]))

    def _like(self, text: str, count: int, before: int | None) -> Sequence[Item]:
        if not count or not (history := self.user.history):
            return ()
        places = [int(hit.id) for hit in self._index.search(text, len(history))]
        if before is not None:
            date = history[before].date
            places = [at for at in places if at < before and (date is None or history[at].date != date)]
        return [history[at] for at in places[:count]]

    @cached_property
    def _index(self) -> BM25:
        return BM25({str(at): item.input or item.output for at, item in enumerate(self.user.history)})


def _lines(*texts: str) -> str:
    return "\n".join(filter(None, texts))
