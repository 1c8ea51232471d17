"""SLEA-RL's library of experience: strategies from successes, and warnings from failures."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from difflib import SequenceMatcher
from typing import Any, Literal

from saltus.credit.embeddings import embed, load_encoder

Zone = Literal["strategy", "warning"]
Ranking = Literal["score", "embedding", "cluster"]
LEVELS: dict[Zone, tuple[str, ...]] = {
    "strategy": ("principle", "method", "example"),
    "warning": ("mistake", "pattern", "diagnostic"),
}
CAPACITY: dict[Zone, int] = {"strategy": 100, "warning": 50}
SHOWN: dict[Zone, int] = {"strategy": 2, "warning": 1}
SIMILARITY = 0.85
"""From this similarity on, two lessons are duplicates, and two observations share a cluster."""
MAX_CLUSTERS, ADVICE_CHARS = 500, 800


@dataclass
class Lesson:
    content: str
    level: str
    score: float


class Lessons:
    """The library. Each of a zone's three levels has its own capacity."""

    def __init__(self, stored: Iterable[Mapping[str, Any]] = ()) -> None:
        self.all = [Lesson(**lesson) for lesson in stored]

    def of(self, zone: Zone) -> list[Lesson]:
        return [lesson for lesson in self.all if lesson.level in LEVELS[zone]]

    def admit(self, new: Lesson, zone: Zone) -> bool:
        """Add a lesson. A duplicate only raises the old one's score; a full level evicts a worse one."""
        for old in self.of(zone):
            if _duplicates(old.content, new.content):
                old.score = max(old.score, new.score)
                return False
        level = [lesson for lesson in self.all if lesson.level == new.level]
        if len(level) >= CAPACITY[zone]:
            worst = min(level, key=lambda lesson: lesson.score)
            if worst.score >= new.score:
                return False
            self.all.remove(worst)
        self.all.append(new)
        return True


@dataclass
class _Cluster:
    advice: str
    uses: int = 0


@dataclass
class Retriever:
    """Retrieves the lessons for an observation. It caches, so make a new one when the lessons change."""

    lessons: Lessons
    ranking: Ranking
    encoder: str
    _clusters: dict[str, _Cluster] = field(default_factory=dict)

    def __call__(self, observation: str) -> str:
        if self.ranking != "cluster":
            return self._retrieve(observation)
        clusters, start = self._clusters, observation[:500]
        prototype = next((text for text in clusters if _ratio(text, start) >= SIMILARITY), start)
        if prototype not in clusters:
            if len(clusters) >= MAX_CLUSTERS:
                del clusters[min(clusters, key=lambda name: clusters[name].uses)]
            clusters[prototype] = _Cluster(self._retrieve(observation))
        clusters[prototype].uses += 1
        return clusters[prototype].advice

    def _retrieve(self, observation: str) -> str:
        lines = []
        for zone, count in SHOWN.items():
            lessons = self.lessons.of(zone)
            scores = [lesson.score for lesson in lessons]
            if lessons and self.ranking != "score":
                texts = [observation, *(lesson.content for lesson in lessons)]
                vectors = embed(texts, load_encoder(self.encoder))
                scores = (vectors[1:] @ vectors[0]).tolist()
            best = sorted(zip(scores, lessons, strict=True), key=lambda pair: -pair[0])[:count]
            lines += [f"{zone.title()}: {lesson.content}" for _, lesson in best]
        chars = ADVICE_CHARS // sum(SHOWN.values()) - 1  # So that strategies cannot crowd out the warning.
        return "\n".join(line if len(line) <= chars else f"{line[: chars - 3]}..." for line in lines)


def _duplicates(one: str, other: str) -> bool:
    one, other = one.lower(), other.lower()
    shared, union = set(one.split()) & set(other.split()), {*one.split(), *other.split()}
    return len(shared) > SIMILARITY * len(union) or _ratio(one[:300], other[:300]) > SIMILARITY


def _ratio(one: str, other: str) -> float:
    """Return difflib's ratio, or 0 if a quick upper bound shows it to be under the threshold."""
    matcher = SequenceMatcher(None, one, other)
    return matcher.ratio() if matcher.quick_ratio() >= SIMILARITY else 0.0
