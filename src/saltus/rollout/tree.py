"""The rollout tree of one group, which is all that a forking rule works with."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from random import Random
from typing import Any, TypeVar

from saltus.credit.state_keys import Key
from saltus.errors import SaltusError
from saltus.records import Episode, Ids, Place
from saltus.rollout.attempts import Attempt, Fork, branch
from saltus.rollout.played import has_loss, rewarded, with_metadata
from saltus.rollout.snapshots import Snapshots

T = TypeVar("T")
Plans = Iterator[Sequence[Attempt]]
"""What a forking rule returns: a generator of the rollouts to run in each round."""
WHOLE_GROUP = "whole_group"
"""A rule that declares that it gives this decides the whole group. Otherwise fresh episodes fill it up."""


@dataclass
class Tree:
    """One group's episodes so far. A forking rule yields lists of `fresh` and `fork` to add to them."""

    first: Attempt
    """The attempt whose task, seed, group and options all the others share."""
    budget: int
    """How many episodes the group may end with: `rollout.group_size`."""
    roots: int
    """How many of them should start from the beginning, before any fork: `source.roots`."""
    vocab_size: int
    decode: Callable[[Ids], str]
    """The tokenizer's decoder."""
    rng: Random
    """A rule takes its random numbers from this, so that runs are reproducible."""
    keys: Sequence[Key] = ()
    """The state keys of the recipe's `credit.keys`."""
    episodes: list[Episode] = field(default_factory=list)
    latest: list[Episode] = field(default_factory=list)
    """The episodes of the list that the rule last yielded, in its order."""
    discarded: list[Episode] = field(default_factory=list)
    attempts: dict[str | None, Attempt] = field(default_factory=dict)

    @property
    def room(self) -> int:
        """The remaining budget, in episodes."""
        return self.budget - len(self.episodes)

    @property
    def sound(self) -> list[Episode]:
        """The episodes that can be forked: they have a reward, and did not break."""
        return rewarded(self.episodes)

    def fresh(self, count: int) -> list[Attempt]:
        """Plan `count` rollouts from the start of the task."""
        first = self.first
        return [self._plan(replace(first, id=f"{first.group}.{len(self.attempts)}")) for _ in range(count)]

    def fork(self, episode: Episode, step: int, call: int = 0, token: int = 0) -> Attempt:
        """Plan a branch that resamples from this token on. A copied token is forked where it was sampled."""
        place = step, call, token
        if not _has_place(episode, *place):
            raise SaltusError(
                f"a rule forks {episode.id} at (step, call, token) {place}, which it does not have"
            )
        by_id = {other.id: other for other in (*self.episodes, *self.discarded)}
        while episode.fork and place <= episode.fork.place:
            episode = by_id[episode.fork.episode]
        parent = self.attempts[episode.id]
        fork = Fork(episode, step, call=call, token=token, earlier=parent.fork, snapshots=parent.snapshots)
        return self._plan(branch(parent.task, fork, len(self.attempts)))

    def _plan(self, attempt: Attempt) -> Attempt:
        attempt = replace(attempt, measure=self.first.measure, snapshots=self.first.snapshots and Snapshots())
        self.attempts[attempt.id] = attempt
        return attempt

    def grow(self, episodes: list[Episode]) -> None:
        self.episodes += episodes
        self.latest = episodes

    def discard(self, episode: Episode) -> None:
        """Leave an episode out of training, which makes room for another. Its cost still counts."""
        self.episodes = [other for other in self.episodes if other.id != episode.id]
        self.discarded.append(episode)

    def note(self, episode: Episode, **metadata: Any) -> None:
        """Add JSON values to an episode's `metadata`, for the advantage estimator to read."""
        self.episodes = [with_metadata(e, metadata) if e.id == episode.id else e for e in self.episodes]

    def sampled_turns(self) -> list[tuple[Episode, int]]:
        """List each node once, as (episode, step): the steps with a sampled token that is no copy."""
        return [(e, turn) for e in self.sound for turn, step in enumerate(e.steps) if has_loss(step)]

    def sampled_tokens(self, episode: Episode, measure: str = "entropy") -> list[tuple[Place, float]]:
        """List the (step, call, token) of each token that the episode sampled, with its entropy in nats.

        `measure` may also be `top_entropy` (over the 10 likeliest tokens) or `top_surprise`.
        """
        if not self.first.measure:
            raise SaltusError('a rule that reads entropy needs @saltus.declare(needs=["sampler_entropy"])')
        return [
            ((turn, number, i), call.signals[measure][i])
            for turn, step in enumerate(episode.steps)
            for number, call in enumerate(step.calls)
            for i in call.scored
        ]


def _has_place(episode: Episode, step: int, call: int, token: int) -> bool:
    if not 0 <= step < len(episode.steps):
        return False
    lengths = [len(c.reply) for c in episode.steps[step].calls] or [0]
    return 0 <= call < len(lengths) and 0 <= token <= lengths[call]


def take_cyclically(ranked: Sequence[T], count: int) -> list[T]:
    """Take the first `count` items, starting over if there are too few."""
    return list(itertools.islice(itertools.cycle(ranked), max(0, count)))
