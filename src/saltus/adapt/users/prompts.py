"""The base class of a prompt format, which turns a user's history into prompts and training examples."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from functools import cached_property

from saltus import registry
from saltus.adapt.users.recipe import Prompt
from saltus.adapt.users.records import Item, User
from saltus.adapt.users.tasks import UserTask
from saltus.engine.chat.template import Template
from saltus.retrieval.lexical import BM25


class Prompter(ABC):
    """Builds one user's prompts. A subclass is a part of the kind `prompt`, which `prompt.format` names."""

    def __init__(self, user: User, task: UserTask, settings: Prompt, template: Template) -> None:
        self.user, self.task, self.settings, self._template = user, task, settings, template
        self.instruction = task.instruction if settings.instruction is None else settings.instruction

    @staticmethod
    @abstractmethod
    def profile_request(items: Sequence[Item]) -> str:
        """The prompt that asks a model to summarise a user from these items of their history."""

    @abstractmethod
    def prompt(self, text: str, retrieved: int, profile: bool) -> str:
        """The prompt for the input `text`, with `retrieved` items of the history, and perhaps the profile."""

    @abstractmethod
    def examples(self, seed: int, queries: bool = False) -> Iterator[tuple[str, str]]:
        """A prompt and its answer for each item of the history, or with `queries`, for each query."""

    def retrieve(self, text: str, count: int, before: int | None = None) -> Sequence[Item]:
        """The `count` items that BM25 ranks highest. With `before`, only those older than that item."""
        history = self.user.history
        if not (count and history):
            return ()
        ranking = [int(hit.id) for hit in self._index.search(text, len(history))]
        if before is not None:
            date = history[before].date
            ranking = [i for i in ranking if i < before and (date is None or history[i].date != date)]
        return [history[i] for i in ranking[:count]]

    def excerpt(self, text: str) -> str:
        """The first `prompt.field_tokens` tokens of a text."""
        limit, encoded = self.settings.field_tokens, text.encode(errors="replace")
        if len(encoded) <= limit:
            return text
        tokenizer = self._template.tokenizer  # The template would cache the user's text.
        ids = tokenizer.encode(encoded.decode(), add_special_tokens=False, verbose=False)
        return text if len(ids) <= limit else str(tokenizer.decode(ids[:limit]))

    @cached_property
    def _index(self) -> BM25:
        """The index is built on first use, and is never stored."""
        return BM25({str(i): item.input or item.output for i, item in enumerate(self.user.history)})


def prompter_class(settings: Prompt) -> type[Prompter]:
    return registry.load("prompt", settings.format)  # type: ignore[return-value]


def make_prompter(user: User, task: UserTask, settings: Prompt, template: Template) -> Prompter:
    return prompter_class(settings)(user, task, settings, template)
