"""OPPU's prompts: the user's profile, items retrieved from their history, and the task, in that order."""

from collections.abc import Iterator, Sequence
from random import Random

from saltus.adapt.users.prompts import Prompter
from saltus.adapt.users.records import Item
from saltus.seeds import wide

NO_INPUT_PROMPT = "Write something, as you would."
PROFILE_REQUEST = (
    "One person wrote these outputs.\n\n{}\n\nDescribe that person's interests and habits in two sentences."
)
MAX_WORDS, MAX_CHARACTERS = 200, 2400
"""How much of each field the profile's writer reads. The second is for languages written without spaces."""


class OppuPrompter(Prompter):
    """Augments a prompt with a profile and with retrieved history. Training retrieves only older items.

    With `prompt.mixed`, a training example shows each of the two half of the time.
    """

    @staticmethod
    def profile_request(items: Sequence[Item]) -> str:
        texts = (
            f"Input: {_truncate(item.input)}\n" * bool(item.input) + f"Output: {_truncate(item.output)}"
            for item in items
        )
        return PROFILE_REQUEST.format("\n\n".join(texts))

    def prompt(self, text: str, retrieved: int, profile: bool, before: int | None = None) -> str:
        sections = [f"About the user: {self.user.profile}"] if profile and self.user.profile else []
        for item in self.retrieve(text, retrieved, before):
            earlier_input = f"Earlier input: {self.excerpt(item.input)}\n" if item.input else ""
            sections.append(f"{earlier_input}The user's output: {self.excerpt(item.output)}")
        return "\n\n".join([*sections, _lines(self.instruction, text) if text else NO_INPUT_PROMPT])

    def examples(self, seed: int, queries: bool = False) -> Iterator[tuple[str, str]]:
        for i, item in enumerate(self.user.queries if queries else self.user.history):
            rng = Random(wide(seed, self.user.id, i))
            with_retrieval, with_profile = (not self.settings.mixed or rng.random() < 0.5 for _ in range(2))
            if not item.input:
                prompt = NO_INPUT_PROMPT
            elif self.task.history_instruction and not queries:
                prompt = _lines(self.task.history_instruction, item.input)
            else:
                retrieved = self.settings.retrieved if with_retrieval else 0
                prompt = self.prompt(item.input, retrieved, with_profile, before=None if queries else i)
            yield prompt, item.output


def _lines(*texts: str) -> str:
    return "\n".join(filter(None, texts))


def _truncate(text: str) -> str:
    return " ".join(text.split()[:MAX_WORDS])[:MAX_CHARACTERS]
