"""SLEA-RL's source: lessons are drawn from each batch, and retrieved at every step of the next."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any

from pydantic import NonNegativeInt, PositiveInt

from saltus.credit import Assignment
from saltus.credit.embeddings import ENCODER
from saltus.declarations import declare
from saltus.evolve.prompts import build_prompt
from saltus.methods.slea_rl.lessons import LEVELS, Lesson, Lessons, Ranking, Retriever, Zone
from saltus.records import Episode
from saltus.rollout import Attempt
from saltus.rollout.forms import Text, form, one_of, some
from saltus.rollout.played import reward_of, rewarded
from saltus.rollout.prompting import ADVICE
from saltus.train.sources.base import NO_REPLAY, Memory, Metrics, Source, count_update

MAX_NEW: dict[Zone, int] = {"strategy": 10, "warning": 5}
REQUESTS: dict[Zone, str] = {
    "strategy": "This episode went well. State briefly what an agent should do again in similar tasks.",
    "warning": "This episode went badly. State briefly what an agent should avoid in similar tasks.",
}


def _form(zone: Zone) -> Any:
    return form("Lessons", lessons=some(form("Lesson", level=one_of(LEVELS[zone]), content=Text), 3))


@declare(needs=["environment", "writer"], prevents=NO_REPLAY)
@dataclass
class Experience(Source):
    """Puts retrieved lessons before each observation, `after` so many updates and with `least` lessons.

    The writer extracts strategies from a batch's best `episodes` with a reward over `threshold`, and warnings
    from the worst of the rest. `ranking` retrieves them by `score`, by the cosine of `encoder`'s `embedding`,
    or by that once for each `cluster` of similar observations.
    """

    ranking: Ranking = "cluster"
    encoder: str = ENCODER
    after: NonNegativeInt = 5
    least: PositiveInt = 10
    episodes: PositiveInt = 5
    threshold: float = 0.5

    def attempts(self, update: int, memory: Memory) -> list[Attempt]:
        return self.held_out(super().attempts(update, memory), memory)

    def held_out(self, attempts: Sequence[Attempt], memory: Memory) -> list[Attempt]:
        lessons = Lessons(memory.get("lessons", ()))
        if memory.get("updates", 0) < self.after or len(lessons.all) < self.least:
            return list(attempts)
        given = {ADVICE: Retriever(lessons, self.ranking, self.encoder)}
        return [replace(attempt, given=given) for attempt in attempts]

    def observe(self, update: int, episodes: list[Episode], credit: Assignment, memory: Memory) -> Metrics:
        lessons, writer = Lessons(memory.get("lessons", ())), self.supplies.writer
        rewards = {writer.excerpt(episode): reward_of(episode) for episode in rewarded(episodes)}
        # A warning's score is how far its episode fell short.
        scores_by_zone: dict[Zone, dict[str, float]] = {
            "strategy": {text: reward for text, reward in rewards.items() if reward > self.threshold},
            "warning": {text: 1 - reward for text, reward in rewards.items() if reward <= self.threshold},
        }
        replies = []
        for zone, scores in scores_by_zone.items():
            texts = sorted(scores, key=scores.__getitem__, reverse=True)[: self.episodes]
            prompts = [build_prompt(REQUESTS[zone], Episode=text) for text in texts]
            written, added = writer.write_within_budget(prompts, _form(zone), update), 0
            for text, reply in zip(texts, written, strict=False):
                if reply and added < MAX_NEW[zone]:
                    new = (Lesson(item.content, item.level, scores[text]) for item in reply.lessons)
                    added += sum(lessons.admit(lesson, zone) for lesson in new)
            replies += written
        memory["lessons"] = list(map(asdict, lessons.all))
        count_update(memory)
        return {
            "lessons": len(lessons.all),
            "proposals": len(replies),
            "invalid_proposals": replies.count(None),
        }
