"""What a method has to work with. The test tasks are not among it."""

import itertools
import json
import logging
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from random import Random
from statistics import fmean
from typing import Any

from saltus import logs
from saltus.endpoint import REFUSAL
from saltus.evolve.prompts import excerpt
from saltus.evolve.writer import Writer
from saltus.records import Episode
from saltus.rollout import Attempt
from saltus.rollout.arena import Arena, adjusted
from saltus.rollout.cut_offs import charged
from saltus.rollout.episodes import AllBroken, EmptyBatch, check_unbroken
from saltus.rollout.forms import Form
from saltus.rollout.played import noted, reward_of, rewarded
from saltus.seeds import wide

log = logging.getLogger("saltus")

Given = Mapping[str, Any]
"""A candidate, as `Attempt.given` hands it to the agent."""


@dataclass
class Lab:
    """A run resumes by doing all again from what is on disk, so a method draws all its chance from `draw`."""

    arena: Arena
    writer: Writer
    agent: Mapping[str, Any]
    """The recipe's `[agent]` table."""
    training: Callable[[range], list[Attempt]]
    validation: list[Attempt]
    validation_temperature: float
    folder: Path
    draw: Random
    counts: Counter[str] = field(default_factory=Counter)
    """A method adds the proposals that it drops unscored, under the reason."""
    broken: int = 0
    """How many episodes could not be scored, or were refused. Each has counted against its candidate."""
    _worst: list[Episode] = field(default_factory=list)
    _drawn: int = 0
    _batches: int = 0
    _requests: int = 0
    _refused: int = -1

    def fresh(self, count: int) -> list[Attempt]:
        """At the next training tasks."""
        self._drawn += count
        return self.training(range(self._drawn - count, self._drawn))

    def play(self, candidates: Sequence[Given], attempts: Sequence[Attempt]) -> list[list[Episode]]:
        """Each candidate's episodes."""
        return self._each(candidates, attempts, self.arena)

    def validate(
        self, candidates: Sequence[Given], attempts: Sequence[Attempt] | None = None
    ) -> list[list[Episode]]:
        """The same, on all or some of `validation`, at the temperature of evaluation."""
        cool = adjusted(self.arena, temperature=self.validation_temperature)
        return self._each(candidates, attempts or self.validation, cool)

    def write(self, prompts: Sequence[str], form: type[Form]) -> list[Form | None]:
        """The writer's reply to each, or `None` where it does not fit the form."""
        self._requests += 1
        return self.writer.write(prompts, form, self._requests)

    def excerpt(self, episode: Episode, turns: int | None = None) -> str:
        return excerpt(episode, self.writer.settings.excerpt_chars, turns)

    def _each(
        self, candidates: Sequence[Given], attempts: Sequence[Attempt], arena: Arena
    ) -> list[list[Episode]]:
        pairs = itertools.product(enumerate(candidates), attempts)
        batch = [replace(one, id=f"{one.id}/{number}", given=given) for (number, given), one in pairs]
        episodes = iter(self.play_each(batch, arena))
        return [list(itertools.islice(episodes, len(attempts))) for _ in candidates]

    def play_each(self, attempts: Sequence[Attempt], arena: Arena | None = None) -> list[Episode]:
        """For attempts that each have their own `given`. A finished batch is never played again."""
        if not attempts:
            return []
        played = charged(self._play_once(attempts, arena or self.arena), self._worst)
        self._worst = sorted(rewarded([*self._worst, *played]), key=reward_of)[:1]
        self.broken += sum(episode.broken for episode in played)
        return played

    def _play_once(self, attempts: Sequence[Attempt], arena: Arena) -> list[Episode]:
        self._batches += 1
        path = self.folder / f"update-{self._batches:06d}.jsonl"
        trials = [f"{wide(one.id, one.seed, json.dumps(one.given, default=repr)):016x}" for one in attempts]
        stored = logs.read(path) if path.exists() else []
        if [episode.metadata.get("trial") for episode in stored] == trials and not _outages(stored):
            return stored
        try:
            played = arena.play(attempts)
        except AllBroken as failure:
            played = failure.episodes
            if all(episode.ending != "unscored" for episode in played):
                # An endpoint may refuse one candidate's text. Two in a row say that the fault is elsewhere.
                if self._refused == self._batches - 1 or not REFUSAL.search(str(failure)):
                    raise
                self._refused = self._batches
                return played
        except EmptyBatch as failure:
            log.warning("a candidate gets no score, since %s", failure)
            played = failure.episodes
        if _outages(played):
            check_unbroken(played)
        played = [noted(own, {"trial": trial}) for own, trial in zip(played, trials, strict=True)]
        logs.write(path, played)
        return played


def _outages(episodes: Sequence[Episode]) -> bool:
    """Whether any broke for a cause that the candidate can have no part in."""
    return any(e.broken and e.ending != "unscored" and not REFUSAL.search(e.error or "") for e in episodes)


def scores(episodes: Sequence[Episode]) -> list[float | None]:
    """One with no reward gets the lowest of the others', and at most 0; `None` if none has a reward."""
    known = [None if episode.broken else episode.reward for episode in episodes]
    lowest = min((min(score, 0.0) for score in known if score is not None), default=None)
    return [lowest if score is None else score for score in known]


def mean_score(episodes: Sequence[Episode]) -> float | None:
    known = [score for score in scores(episodes) if score is not None]
    return fmean(known) if known else None


def gain(new: Sequence[Episode], old: Sequence[Episode]) -> float:
    """Over all tasks, with the two scored together, so that breaking off an episode gains nothing."""
    both = [score or 0.0 for score in scores(charged([*new, *old]))]
    return round(sum(both[: len(new)]) - sum(both[len(new) :]), 9)
