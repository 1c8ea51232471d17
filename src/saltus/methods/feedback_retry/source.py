"""The episode source of the method `feedback_retry`."""

from dataclasses import dataclass, replace
from statistics import fmean
from typing import Literal

from pydantic import BaseModel, PositiveInt

from saltus.credit import Assignment
from saltus.credit.by_trees import RETRY
from saltus.declarations import declare
from saltus.evolve.prompts import excerpt, sections
from saltus.records import Episode, as_text
from saltus.rollout.forms import Text
from saltus.rollout.played import in_groups, noted, reward_of, rewarded
from saltus.rollout.prompting import ADVICE
from saltus.train.sources.base import NO_REPLAY, Memory, Metrics, Source, play_late

REVIEW = "This attempt at a task failed. Say briefly what went wrong, and what to do in the next."


class Feedback(BaseModel):
    feedback: Text


@declare(
    needs=lambda settings: ["environment", *["writer"] * (settings["feedback"] == "writer")],
    prevents=[*NO_REPLAY, "resampling"],
)
@dataclass
class Retries(Source):
    """A group that fails tries again, up to `rounds` times, with its best record or the writer's review."""

    rounds: PositiveInt = 1
    feedback: Literal["record", "writer"] = "record"

    def next_batch(self, update: int, memory: Memory) -> list[Episode]:
        arena, attempts = self.supplies.arena, self.attempts(update, memory)
        played = list(latest := arena.play(attempts))
        for number in range(1, self.rounds + 1):
            tries = in_groups(rewarded(latest))
            lost = [max(own, key=reward_of) for own in tries if not any(e.success for e in own)]
            if not (said := self._feedback(lost, (update, number))):
                break
            again = [
                replace(
                    own,
                    id=f"{own.id}/retry {number}",
                    given={ADVICE: lambda seen, text=said[own.group]: text},
                )
                for own in attempts
                if own.group in said
            ]
            latest = [noted(e, {RETRY: number, "feedback": said[e.group]}) for e in play_late(arena, again)]
            played += latest
        return played

    def _feedback(self, lost: list[Episode], occasion: object) -> dict[str | None, str]:
        """For each group. One whose review was invalid, or not affordable, gets no other try."""
        writer = self.supplies.writer
        if self.feedback != "writer":
            return {episode.group: _record(episode, writer.settings.text_chars) for episode in lost}
        prompts = [sections(REVIEW, Attempt=excerpt(own, writer.settings.excerpt_chars)) for own in lost]
        reviews = zip(lost, writer.write_while_affordable(prompts, Feedback, occasion), strict=False)
        return {episode.group: f"Feedback: {review.feedback}" for episode, review in reviews if review}

    def observe(self, update: int, episodes: list[Episode], credit: Assignment, memory: Memory) -> Metrics:
        first = [bool(e.success) for e in episodes if RETRY not in e.metadata]
        found = {"retries": sum(RETRY in episode.metadata for episode in episodes)}
        return found | ({"fresh_success": fmean(first)} if first else {})


def _record(episode: Episode, most: int) -> str:
    told = f"{'; '.join(step.action for step in episode.steps)}\n{as_text(episode.final_observation or '')}"
    return f"This failed: {told if len(told) <= most else '...' + told[-most:]}"
