"""The loop that improves text: propose, evaluate, keep. It names no method."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from saltus.evolve.lab import Given, Lab, gain, mean_score
from saltus.records import Episode
from saltus.rollout.prompting import INSTRUCTION


@dataclass(frozen=True)
class Proposal:
    text: str
    parent: str = ""
    """The text that it was made from."""
    critique: str = ""
    """Why."""


@dataclass(frozen=True)
class Verdict:
    round: int
    proposal: Proposal
    score: float | None
    kept: bool


class Method(ABC):
    """By default the text is the agent's instruction, and the best is what gains most in validation.

    A subclass's further parameters are its settings.
    """

    def __init__(self, lab: Lab) -> None:
        self.lab = lab
        self.best: str = lab.agent.get("instruction", "")
        self._validated: dict[str, list[Episode]] = {}

    @abstractmethod
    def propose(self) -> Iterator[Sequence[Proposal]]:
        """Each round's proposals. They are evaluated, and kept or not, before it is asked to go on."""

    def evaluate(self, proposals: Sequence[Proposal]) -> Sequence[float | None]:
        self.validated(*(proposal.text for proposal in proposals))
        return [mean_score(self._validated[proposal.text]) for proposal in proposals]

    def keep(self, proposal: Proposal, score: float | None) -> bool:
        if better := gain(*self.validated(proposal.text, self.best)) > 0:
            self.best = proposal.text
        return better

    def given(self, text: str) -> Given:
        return {INSTRUCTION: text}

    def result(self) -> tuple[dict[str, Any], dict[str, str]]:
        """The changes to the recipe's `[agent]` table, and files to put beside it."""
        return {"instruction": self.best}, {"instruction.txt": f"{self.best}\n"}

    def validated(self, *texts: str) -> list[list[Episode]]:
        new = [text for text in dict.fromkeys(texts) if text not in self._validated]
        self._validated |= zip(new, self.lab.validate(list(map(self.given, new))), strict=True)
        return [self._validated[text] for text in texts]


def rounds(method: Method) -> Iterator[list[Verdict]]:
    for number, proposals in enumerate(method.propose(), 1):
        scored = list(zip(proposals, method.evaluate(proposals), strict=True))
        # The best first, so that of two gains only the greater is kept.
        scored.sort(key=lambda pair: (pair[1] is None, -(pair[1] or 0)))
        yield [Verdict(number, proposal, score, method.keep(proposal, score)) for proposal, score in scored]
