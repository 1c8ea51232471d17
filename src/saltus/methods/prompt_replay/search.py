"""Reinforced prompt optimisation: feedback on each turn, and a rewriter that recalls earlier rounds."""

from collections import deque
from collections.abc import Iterator, Sequence
from typing import Literal

from pydantic import BaseModel, NonNegativeInt, PositiveInt

from saltus.evolve.lab import Lab
from saltus.evolve.method import Method, Proposal
from saltus.evolve.prompts import REWRITE, Note, Rewrite, clip, sections
from saltus.records import Episode
from saltus.rollout.forms import Text

TURN = (
    "Judge the agent's last turn. Predict the reaction to it, say whether the task will succeed, "
    "and suggest how the agent could do better."
)
WHOLE = "Say what the agent did well and badly in this episode."
SUMMARISE = "Sum up this feedback on an agent's turns as one note on what it should do differently."


class TurnFeedback(BaseModel):
    reaction: Text
    will_succeed: bool
    suggestion: Text


class PromptReplay(Method):
    """The rewriter sees the last `replay` instructions with their feedback, besides the present one."""

    def __init__(
        self,
        lab: Lab,
        episodes: PositiveInt = 10,
        rewrites: PositiveInt = 2,
        replay: NonNegativeInt = 5,
        feedback: Literal["turn", "episode"] = "turn",
    ) -> None:
        super().__init__(lab)
        self.episodes, self.rewrites, self.feedback = episodes, rewrites, feedback
        self.earlier: deque[str] = deque(maxlen=replay)

    def propose(self) -> Iterator[Sequence[Proposal]]:
        lab = self.lab
        while True:
            current = self.best
            played = [e for e in lab.play([self.given(current)], lab.fresh(self.episodes))[0] if not e.broken]
            if self.feedback == "turn":
                prompts = [
                    sections(SUMMARISE, Feedback=clip("\n".join(notes), lab.writer.settings.excerpt_chars))
                    for notes in self._turn_by_turn(played)
                    if notes
                ]
            else:
                prompts = [sections(WHOLE, Episode=lab.excerpt(episode)) for episode in played]
            notes = "\n".join(dict.fromkeys(f"- {own.note}" for own in lab.write(prompts, Note) if own))
            prompt = sections(REWRITE, Earlier_rounds=list(self.earlier), Instruction=current, Feedback=notes)
            self.earlier.append(f"Instruction: {current}\nFeedback:\n{notes}")
            yield [
                Proposal(r.instruction, current, notes)
                for r in lab.write([prompt] * self.rewrites, Rewrite)
                if r
            ]

    def _turn_by_turn(self, episodes: Sequence[Episode]) -> list[list[str]]:
        """The feedback on a turn is given what came before it, and nothing of what came after."""
        notes: list[list[str]] = [[] for _ in episodes]
        for turn in range(1, max((len(episode.steps) for episode in episodes), default=0) + 1):
            going = [(e, own) for e, own in zip(episodes, notes, strict=True) if len(e.steps) >= turn]
            prompts = [
                sections(TURN, Episode_so_far=self.lab.excerpt(e, turn), Earlier_feedback=own)
                for e, own in going
            ]
            for (_, own), reply in zip(going, self.lab.write(prompts, TurnFeedback), strict=True):
                if reply:
                    forecast = "success" if reply.will_succeed else "failure"
                    own.append(f"Turn {turn}: {reply.reaction} Forecast: {forecast}. {reply.suggestion}")
        return notes
