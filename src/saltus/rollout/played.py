"""Reading and changing episodes that have been played."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import Any

from saltus.credit.calling import groups
from saltus.records import Call, Episode, Step


def is_sound(episode: Episode) -> bool:
    return not episode.broken and episode.reward is not None


def rewarded(episodes: Iterable[Episode]) -> list[Episode]:
    """Those that did not break, and have a reward."""
    return list(filter(is_sound, episodes))


def reward_of(episode: Episode) -> float:
    return episode.reward or 0.0


def decided(step: Step) -> bool:
    """Whether the policy had a choice to make in it."""
    return any(call.scored for call in step.calls)


def calls_of(*episodes: Episode) -> list[Call]:
    return [call for episode in episodes for step in episode.steps for call in step.calls]


def in_groups(episodes: Sequence[Episode]) -> list[list[Episode]]:
    return [[episodes[at] for at in members] for members in groups(episodes)]


def noted(episode: Episode, facts: dict[str, Any]) -> Episode:
    """With more metadata."""
    return replace(episode, metadata={**episode.metadata, **facts})


def edited(episode: Episode, change: Callable[[Call], Call], start: int = 0) -> Episode:
    """With each call changed, from the step `start` on."""
    later = (replace(step, calls=tuple(map(change, step.calls))) for step in episode.steps[start:])
    return replace(episode, steps=(*episode.steps[:start], *later))
