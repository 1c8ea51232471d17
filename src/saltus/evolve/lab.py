"""The rollouts and the writer that a prompt optimiser works with, and how its candidates are scored."""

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
from saltus.evolve.prompts import TRIAL
from saltus.evolve.writer import Writer
from saltus.records import Episode
from saltus.rollout import Attempt
from saltus.rollout.arena import Arena, with_settings
from saltus.rollout.cut_offs import with_cut_off_penalty
from saltus.rollout.episodes import AllBroken, EmptyBatch, check_unbroken
from saltus.rollout.forms import Form
from saltus.rollout.played import reward_of, rewarded, with_metadata
from saltus.seeds import wide

log = logging.getLogger("saltus")

Given = Mapping[str, Any]
"""A candidate, in the form in which `Attempt.given` hands it to the agent."""


@dataclass
class Lab:
    """A prompt optimiser's context: it runs rollouts and queries the writer. It has no test task."""

    arena: Arena
    writer: Writer
    agent: Mapping[str, Any]
    """The recipe's `[agent]` table."""
    training: Callable[[range], list[Attempt]]
    validation: list[Attempt]
    validation_temperature: float
    folder: Path
    draw: Random
    """The rng. A run resumes by running the method again on cached replies, so use no other."""
    counts: Counter[str] = field(default_factory=Counter)
    """The proposals that the method dropped unscored, by reason: `duplicate` or `invalid`."""
    broken: int = 0
    """How many episodes could not be scored, or were refused. Each has counted against its candidate."""
    _worst_episode: list[Episode] = field(default_factory=list)
    _tasks_drawn: int = 0
    _batches: int = 0
    _writer_requests: int = 0
    _last_refused_batch: int = -1

    def fresh(self, count: int) -> list[Attempt]:
        """Return one attempt for each of the next `count` training tasks."""
        self._tasks_drawn += count
        return self.training(range(self._tasks_drawn - count, self._tasks_drawn))

    def play(self, candidates: Sequence[Given], attempts: Sequence[Attempt]) -> list[list[Episode]]:
        """Roll out every candidate on every attempt, and return each candidate's episodes."""
        return self._play_all_pairs(candidates, attempts, self.arena)

    def validate(
        self, candidates: Sequence[Given], attempts: Sequence[Attempt] | None = None
    ) -> list[list[Episode]]:
        """Roll out every candidate at `eval.temperature`, by default on all validation tasks."""
        arena = with_settings(self.arena, temperature=self.validation_temperature)
        return self._play_all_pairs(candidates, attempts or self.validation, arena)

    def write(self, prompts: Sequence[str], form: type[Form]) -> list[Form | None]:
        """Return the writer's reply to each prompt as the pydantic model `form`, or `None` if invalid."""
        self._writer_requests += 1
        return self.writer.write(prompts, form, self._writer_requests)

    def play_each(self, attempts: Sequence[Attempt], arena: Arena | None = None) -> list[Episode]:
        """Roll out attempts that each carry their own candidate in `given`."""
        if not attempts:
            return []
        episodes = with_cut_off_penalty(
            self._load_or_play(attempts, arena or self.arena), self._worst_episode
        )
        self._worst_episode = sorted(rewarded([*self._worst_episode, *episodes]), key=reward_of)[:1]
        self.broken += sum(episode.broken for episode in episodes)
        return episodes

    def _play_all_pairs(
        self, candidates: Sequence[Given], attempts: Sequence[Attempt], arena: Arena
    ) -> list[list[Episode]]:
        pairs = itertools.product(enumerate(candidates), attempts)
        batch = [replace(attempt, id=f"{attempt.id}/{i}", given=given) for (i, given), attempt in pairs]
        episodes = iter(self.play_each(batch, arena))
        return [list(itertools.islice(episodes, len(attempts))) for _ in candidates]

    def _load_or_play(self, attempts: Sequence[Attempt], arena: Arena) -> list[Episode]:
        """Each finished batch is stored, so that a resumed run does not play it again."""
        self._batches += 1
        path = self.folder / f"update-{self._batches:06d}.jsonl"
        hashes = [f"{wide(a.id, a.seed, json.dumps(a.given, default=repr)):016x}" for a in attempts]
        stored = logs.read(path) if path.exists() else []
        if [episode.metadata.get(TRIAL) for episode in stored] == hashes and not _has_outage(stored):
            return stored
        try:
            episodes = arena.play(attempts)
        except AllBroken as failure:
            episodes = failure.episodes
            if all(episode.ending != "unscored" for episode in episodes):
                # An endpoint may refuse one candidate's text. Two in a row say that the fault is elsewhere.
                if self._last_refused_batch == self._batches - 1 or not REFUSAL.search(str(failure)):
                    raise
                self._last_refused_batch = self._batches
                return episodes
        except EmptyBatch as failure:
            log.warning("a candidate gets no score, since %s", failure)
            episodes = failure.episodes
        if _has_outage(episodes):
            check_unbroken(episodes)
        episodes = [
            with_metadata(episode, {TRIAL: digest}) for episode, digest in zip(episodes, hashes, strict=True)
        ]
        logs.write(path, episodes)
        return episodes


def _has_outage(episodes: Sequence[Episode]) -> bool:
    """Say whether an episode broke for a reason that the candidate cannot have caused."""
    return any(e.broken and e.ending != "unscored" and not REFUSAL.search(e.error or "") for e in episodes)


def episode_scores(episodes: Sequence[Episode]) -> list[float | None]:
    """Return the rewards. A missing one becomes the lowest of the others, at most 0, if there are any."""
    rewards = [None if episode.broken else episode.reward for episode in episodes]
    lowest = min((min(reward, 0.0) for reward in rewards if reward is not None), default=None)
    return [lowest if reward is None else reward for reward in rewards]


def mean_score(episodes: Sequence[Episode]) -> float | None:
    scores = [score for score in episode_scores(episodes) if score is not None]
    return fmean(scores) if scores else None


def gain(new: Sequence[Episode], old: Sequence[Episode]) -> float:
    """Return the difference in total score. Both are scored together, so breaking episodes gains nothing."""
    scores = [score or 0.0 for score in episode_scores(with_cut_off_penalty([*new, *old]))]
    return round(sum(scores[: len(new)]) - sum(scores[len(new) :]), 9)
