"""Finding the held-out task that a stored episode shows, by what it says and not only by its id."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cached_property

from saltus.aio import run_sync
from saltus.envs import Environment, Split
from saltus.envs.taskfiles import text_of
from saltus.records import Episode, Task, as_text
from saltus.retrieval.wording import wording
from saltus.rollout.attempts import Attempt
from saltus.rollout.episodes import play_one
from saltus.rollout.game import Game
from saltus.rollout.settings import RolloutSettings

Opener = Callable[[Task, int], str | None]
"""The wording of a task's first observation under a seed, or `None` if it cannot be had."""

MOST_OPENED = 1000
"""Of each held-out split. A run is tested on the first of them."""
_SENTENCE_BREAK = re.compile(r"\n|(?<=[.?!:\"'>])\s+|(?<=[>。])|(?=</)")


def opening_of(make_env: Callable[[], Environment], deadline: float, task: Task, seed: int) -> str | None:
    async def take_no_step(game: Game) -> None:
        pass

    settings = RolloutSettings(step_timeout=deadline)
    episode = run_sync(play_one(Attempt(task, seed, task.id), make_env, settings, take_no_step))
    return None if episode.broken else wording(as_text(episode.final_observation or ""))


class HeldOut:
    """What a training task says too, as in a game with a secret, tells nothing. There the id decides."""

    def __init__(self, splits: Mapping[Split, Sequence[Task]], opener: Opener, only_seeds: bool) -> None:
        self._splits, self._opener, self._only_seeds = splits, opener, only_seeds
        self._openings: dict[tuple[str, int], str | None] = {}
        self._train = {task.id: task for task in splits["train"]}
        held_out = (task for task in (*splits["validation"], *splits["test"]) if task.id not in self._train)
        self._held_out = {task.id: task for task in held_out}
        self._by_text: dict[str, list[Task]] = defaultdict(list)
        for task in (*self._train.values(), *self._held_out.values()):
            if text := wording(text_of(task.data)):
                self._by_text[text].append(task)
        self._longest = max(map(len, self._by_text), default=0)

    def task_in(self, episode: Episode) -> Task | None:
        namesake = self._held_out.get(episode.task_id)
        if not episode.steps:
            return namesake
        opening = as_text(episode.steps[0].observation)
        for askers in (*self._askers(opening), *self._askers(episode.system or "")):
            if all(task.id in self._held_out for task in askers):
                return namesake if namesake in askers else askers[0]
        if twin := self._by_opening.get(opening_words := wording(opening)):
            likely_first = sorted(self._train.values(), key=lambda task: task.id != episode.task_id)
            if not any(self._open(task, 0) == opening_words for task in likely_first):
                return twin
        return namesake if namesake and not self._differs(episode, namesake) else None

    def _askers(self, text: str) -> Iterator[list[Task]]:
        """The tasks that ask each run of whole sentences, unless it is part of a longer such run."""
        sentences = list(filter(str.strip, _SENTENCE_BREAK.split(text))) if self._by_text else []
        covered = 0
        for start in range(len(sentences)):
            askers = None
            for end in range(max(start, covered) + 1, len(sentences) + 1):
                if len(run := wording(" ".join(sentences[start:end]))) > self._longest:
                    break
                if run in self._by_text:
                    askers, covered = self._by_text[run], end
            if askers:
                yield askers

    @cached_property
    def _by_opening(self) -> dict[str, Task]:
        """The held-out tasks whose data do not say what they ask."""
        first = (*self._splits["validation"][:MOST_OPENED], *self._splits["test"][:MOST_OPENED])
        silent = (task for task in first if task.id in self._held_out and not text_of(task.data))
        listed = (task for task in silent if not self._is_only_a_seed(task))
        return {opening: task for task in listed if (opening := self._open(task, 0))}

    def _open(self, task: Task, seed: int) -> str | None:
        if (task.id, seed) not in self._openings:
            self._openings[task.id, seed] = self._opener(task, seed)
        return self._openings[task.id, seed]

    def _is_only_a_seed(self, task: Task) -> bool:
        return self._only_seeds and not task.data

    def _differs(self, episode: Episode, task: Task) -> bool:
        """Whether the episode is surely of another task."""
        shown = wording(" ".join([episode.system or "", *(as_text(s.observation) for s in episode.steps)]))
        text = wording(text_of(task.data))
        if self._is_only_a_seed(task) or (text and f" {text} " in f" {shown} "):
            return False
        if (opening := self._open(task, episode.seed or 0)) is None or (text and text in opening):
            return bool(text)
        is_repeatable = episode.seed is not None or opening == self._open(task, 1)
        return is_repeatable and f" {opening} " not in f" {shown} "
