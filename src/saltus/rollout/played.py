"""Small functions that read and edit finished episodes."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import Any

from saltus.credit.calling import groups
from saltus.records import Call, Episode, Step


def is_rewarded(episode: Episode) -> bool:
    """Say whether the episode did not break, and has a reward."""
    return not episode.broken and episode.reward is not None


def rewarded(episodes: Iterable[Episode]) -> list[Episode]:
    """Return the episodes that did not break, and have a reward."""
    return list(filter(is_rewarded, episodes))


def reward_of(episode: Episode) -> float:
    return episode.reward or 0.0


def has_loss(step: Step) -> bool:
    """Say whether any of the step's tokens has a loss."""
    return any(call.scored for call in step.calls)


def calls_of(*episodes: Episode) -> list[Call]:
    return [call for episode in episodes for step in episode.steps for call in step.calls]


def in_groups(episodes: Sequence[Episode]) -> list[list[Episode]]:
    return [[episodes[i] for i in members] for members in groups(episodes)]


def with_metadata(episode: Episode, facts: dict[str, Any]) -> Episode:
    """Return a copy of the episode with `facts` added to its metadata."""
    return replace(episode, metadata={**episode.metadata, **facts})


def map_calls(episode: Episode, change: Callable[[Call], Call], start: int = 0) -> Episode:
    """Return a copy of the episode with `change` applied to each call, from the step `start` on."""
    later = (replace(step, calls=tuple(map(change, step.calls))) for step in episode.steps[start:])
    return replace(episode, steps=(*episode.steps[:start], *later))
