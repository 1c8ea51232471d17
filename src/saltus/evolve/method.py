"""The contract of a prompt optimiser, and its loop: propose, evaluate, keep."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from saltus.evolve.lab import Given, Lab, gain, mean_score
from saltus.records import Episode
from saltus.rollout.prompting import INSTRUCTION


@dataclass(frozen=True)
class Proposal:
    """A candidate text."""

    text: str
    parent: str = ""
    """The text that it was derived from, which the report shows it against."""
    critique: str = ""
    """The reason for the change."""


@dataclass(frozen=True)
class Verdict:
    round: int
    proposal: Proposal
    score: float | None
    kept: bool


class Method(ABC):
    """A prompt optimiser. A subclass's parameters after `lab` are its settings, the keys of `[evolve]`.

    By default the text is the agent's instruction, and `best` is the one that scores highest in validation.
    """

    def __init__(self, lab: Lab) -> None:
        self.lab = lab
        self.best: str = lab.agent.get("instruction", "")
        self._validated: dict[str, list[Episode]] = {}

    @abstractmethod
    def propose(self) -> Iterator[Sequence[Proposal]]:
        """Yield each round's proposals. They are evaluated, and kept or not, before the generator resumes."""

    def evaluate(self, proposals: Sequence[Proposal]) -> Sequence[float | None]:
        """Score each proposal, by default with its mean reward on the validation tasks."""
        return list(map(mean_score, self.validated(*(proposal.text for proposal in proposals))))

    def keep(self, proposal: Proposal, score: float | None) -> bool:
        """Accept or reject a proposal. By default it replaces `best` if it beats that in validation."""
        is_better = gain(*self.validated(proposal.text, self.best)) > 0
        if is_better:
            self.best = proposal.text
        return is_better

    def given(self, text: str) -> Given:
        """Wrap a candidate text as the agent receives it."""
        return {INSTRUCTION: text}

    def result(self) -> tuple[dict[str, Any], dict[str, str]]:
        """Return the changes to the recipe's `[agent]` table, and the files to write beside it."""
        return {"instruction": self.best}, {"instruction.txt": f"{self.best}\n"}

    def validated(self, *texts: str) -> list[list[Episode]]:
        """Return each text's validation episodes, which are played only once."""
        new = [text for text in dict.fromkeys(texts) if text not in self._validated]
        self._validated |= zip(new, self.lab.validate(list(map(self.given, new))), strict=True)
        return [self._validated[text] for text in texts]


def rounds(method: Method) -> Iterator[list[Verdict]]:
    for number, proposals in enumerate(method.propose(), 1):
        scored = list(zip(proposals, method.evaluate(proposals), strict=True))
        # The best comes first, so that of two improvements only the greater is kept.
        scored.sort(key=lambda pair: (pair[1] is None, -(pair[1] or 0)))
        yield [Verdict(number, proposal, score, method.keep(proposal, score)) for proposal, score in scored]
