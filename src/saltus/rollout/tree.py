"""One group as a rule for forks sees it."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from random import Random
from typing import Any

from saltus.credit.keying import Key
from saltus.errors import SaltusError
from saltus.records import Episode, Ids, Place
from saltus.rollout.attempts import Attempt, Fork, branch
from saltus.rollout.played import decided, noted, rewarded
from saltus.rollout.trails import Trail

Plans = Iterator[Sequence[Attempt]]
WHOLE_GROUP = "whole_group"
"""A rule that gives this decides the whole group. After any other, fresh episodes fill what room is left."""


@dataclass
class Tree:
    first: Attempt
    """Its task, seed and group are those of all. If it has a trail, all get one."""
    budget: int
    """How many episodes the group may end with."""
    roots: int
    """How many of them should start from the beginning, before any fork."""
    vocabulary: int
    decode: Callable[[Ids], str]
    draw: Random
    keys: Sequence[Key] = ()
    """What the recipe's credit counts as the same state."""
    episodes: list[Episode] = field(default_factory=list)
    latest: list[Episode] = field(default_factory=list)
    """What came of the last plans, in their order."""
    discarded: list[Episode] = field(default_factory=list)
    attempts: dict[str | None, Attempt] = field(default_factory=dict)

    @property
    def room(self) -> int:
        return self.budget - len(self.episodes)

    @property
    def sound(self) -> list[Episode]:
        """The episodes that can be forked."""
        return rewarded(self.episodes)

    def fresh(self, count: int) -> list[Attempt]:
        first = self.first
        return [self._plan(replace(first, id=f"{first.group}.{len(self.attempts)}")) for _ in range(count)]

    def fork(self, episode: Episode, step: int, call: int = 0, token: int = 0) -> Attempt:
        """A branch that draws this token anew. A copied token is forked in the episode that drew it."""
        place, named = (step, call, token), {own.id: own for own in (*self.episodes, *self.discarded)}
        if not _has_place(episode, *place):
            raise SaltusError(
                f"a rule forks {episode.id} at (step, call, token) {place}, which it does not have"
            )
        while episode.fork and place <= episode.fork.place:
            episode = named[episode.fork.episode]
        parent = self.attempts[episode.id]
        fork = Fork(episode, step, call=call, token=token, earlier=parent.fork, trail=parent.trail)
        return self._plan(branch(parent.task, fork, len(self.attempts)))

    def _plan(self, attempt: Attempt) -> Attempt:
        self.attempts[attempt.id] = attempt = replace(
            attempt, measure=self.first.measure, trail=self.first.trail and Trail()
        )
        return attempt

    def grow(self, played: list[Episode]) -> None:
        self.episodes += played
        self.latest = played

    def discard(self, episode: Episode) -> None:
        """It is not trained on, and leaves room for another. Its cost still counts."""
        self.episodes = [own for own in self.episodes if own.id != episode.id]
        self.discarded.append(episode)

    def note(self, episode: Episode, **facts: Any) -> None:
        """Add to its metadata, for the method of credit to read."""
        self.episodes = [noted(episode, facts) if own.id == episode.id else own for own in self.episodes]

    def own_turns(self) -> list[tuple[Episode, int]]:
        """Each node once: the steps that are no copies, and in which the policy decided something."""
        return [
            (episode, turn)
            for episode in self.sound
            for turn, step in enumerate(episode.steps)
            if decided(step)
        ]


def _has_place(episode: Episode, step: int, call: int, token: int) -> bool:
    if not 0 <= step < len(episode.steps):
        return False
    lengths = [len(own.reply) for own in episode.steps[step].calls] or [0]
    return 0 <= call < len(lengths) and 0 <= token <= lengths[call]


def decisions(episode: Episode, signal: str) -> list[tuple[Place, float]]:
    """Each token that the episode drew, and a measure of it."""
    return [
        ((turn, number, at), call.signals[signal][at])
        for turn, step in enumerate(episode.steps)
        for number, call in enumerate(step.calls)
        for at in call.scored
    ]


def cycled(best_first: Sequence[Any], count: int) -> list[Any]:
    return list(itertools.islice(itertools.cycle(best_first), max(0, count)))
