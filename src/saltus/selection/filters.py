"""Selections that keep some of the episodes."""

import math
from statistics import stdev
from typing import Annotated

from pydantic import Field, PositiveInt

from saltus.credit.steps import succeeded
from saltus.records import Episode
from saltus.rollout.played import in_groups, reward_of, rewarded
from saltus.selection.building import gives
from saltus.signals import Means


def successes(episodes: list[Episode], means: Means, most: PositiveInt | None = None) -> list[Episode]:
    """Rejection sampling: each distinct success, or the `most` shortest of each group."""
    kept = []
    for group in in_groups(episodes):
        distinct = {
            tuple(step.action for step in own.steps): own for own in reversed(group) if succeeded(own)
        }
        kept += sorted(distinct.values(), key=lambda own: len(own.steps))[:most]
    return kept


@gives("episodes", needs=["groups"])
def varied(
    episodes: list[Episode], means: Means, share: Annotated[float, Field(gt=0, le=1)] = 0.25
) -> list[Episode]:
    """StarPO-S: the `share` of groups, and at least one, whose rewards differ most."""
    ranked = sorted(in_groups(rewarded(episodes)), key=lambda group: -_deviation(list(map(reward_of, group))))
    return [own for group in ranked[: max(1, math.floor(share * len(ranked)))] for own in group]


def _deviation(rewards: list[float]) -> float:
    return stdev(rewards) if len(rewards) > 1 else 0.0


@gives("episodes", needs=["groups"])
def mixed(episodes: list[Episode], means: Means) -> list[Episode]:
    """DAPO: the first `rollout.tasks` groups that have both a success and a failure."""
    return [own for group in mixed_groups(episodes)[: means.arena.settings.tasks] for own in group]


def mixed_groups(episodes: list[Episode]) -> list[list[Episode]]:
    return [
        group
        for group in in_groups(episodes)
        if {succeeded(own) for own in group if not own.broken} >= {True, False}
    ]
