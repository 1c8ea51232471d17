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
ALIKE, CLUSTERS, ADVICE_CHARS = 0.85, 500, 800


@dataclass
class Lesson:
    content: str
    level: str
    score: float


class Lessons:
    def __init__(self, stored: Iterable[Mapping[str, Any]] = ()) -> None:
        self.all = [Lesson(**lesson) for lesson in stored]

    def of(self, zone: Zone) -> list[Lesson]:
        return [lesson for lesson in self.all if lesson.level in LEVELS[zone]]

    def admit(self, new: Lesson, zone: Zone) -> bool:
        """A duplicate only raises the old lesson's score. A full level takes only a better one."""
        if old := next((old for old in self.of(zone) if _duplicates(old.content, new.content)), None):
            old.score = max(old.score, new.score)
            return False
        if len(level := [lesson for lesson in self.all if lesson.level == new.level]) >= CAPACITY[zone]:
            if (worst := min(level, key=lambda lesson: lesson.score)).score >= new.score:
                return False
            self.all.remove(worst)
        self.all.append(new)
        return True


@dataclass
class _Cluster:
    advice: str
    uses: int = 0


@dataclass
class Adviser:
    """From an observation to the lessons for it. Make a new one whenever the lessons change."""

    lessons: Lessons
    ranking: Ranking
    encoder: str
    _clusters: dict[str, _Cluster] = field(default_factory=dict)

    def __call__(self, observation: str) -> str:
        if self.ranking != "cluster":
            return self._retrieve(observation)
        clusters, start = self._clusters, observation[:500]
        founder = next((founder for founder in clusters if _ratio(founder, start, ALIKE) >= ALIKE), start)
        if founder not in clusters:
            if len(clusters) >= CLUSTERS:
                del clusters[min(clusters, key=lambda name: clusters[name].uses)]
            clusters[founder] = _Cluster(self._retrieve(observation))
        clusters[founder].uses += 1
        return clusters[founder].advice

    def _retrieve(self, observation: str) -> str:
        lines = []
        for zone, count in SHOWN.items():
            lessons = self.lessons.of(zone)
            merits = [lesson.score for lesson in lessons]
            if lessons and self.ranking != "score":
                vectors = embed([observation, *(one.content for one in lessons)], load_encoder(self.encoder))
                merits = (vectors[1:] @ vectors[0]).tolist()
            best = sorted(zip(merits, lessons, strict=True), key=lambda pair: -pair[0])[:count]
            lines += [f"{zone.title()}: {lesson.content}" for _, lesson in best]
        room = ADVICE_CHARS // sum(SHOWN.values()) - 1  # So that strategies cannot crowd out the warning.
        return "\n".join(line if len(line) <= room else f"{line[: room - 3]}..." for line in lines)


def _duplicates(one: str, other: str) -> bool:
    one, other = one.lower(), other.lower()
    ours, theirs = set(one.split()), set(other.split())
    return len(ours & theirs) > ALIKE * len(ours | theirs) or _ratio(one[:300], other[:300], ALIKE) > ALIKE


def _ratio(one: str, other: str, wanted: float) -> float:
    """difflib's, or 0 if a quick bound shows it to be under `wanted`."""
    matcher = SequenceMatcher(None, one, other)
    return matcher.ratio() if matcher.quick_ratio() >= wanted else 0.0
