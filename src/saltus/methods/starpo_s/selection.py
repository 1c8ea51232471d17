"""The data selection of the method `starpo_s`."""

import math
from statistics import stdev
from typing import Annotated

from pydantic import Field

from saltus.records import Episode
from saltus.rollout.played import in_groups, reward_of, rewarded
from saltus.selection.building import gives
from saltus.signals import Means


@gives("episodes", needs=["groups", "rewards"])
def varied(
    episodes: list[Episode], means: Means, share: Annotated[float, Field(gt=0, le=1)] = 0.25
) -> list[Episode]:
    """StarPO-S: the `share` of groups, and at least one, whose rewards differ most."""
    ranked = sorted(in_groups(rewarded(episodes)), key=lambda group: -_deviation(list(map(reward_of, group))))
    return [own for group in ranked[: max(1, math.floor(share * len(ranked)))] for own in group]


def _deviation(rewards: list[float]) -> float:
    return stdev(rewards) if len(rewards) > 1 else 0.0
