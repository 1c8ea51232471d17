"""StarPO-S's filter, which trains only on the groups whose rewards vary most."""

import math
from statistics import stdev
from typing import Annotated

from pydantic import Field

from saltus.records import Episode
from saltus.rollout.played import in_groups, reward_of, rewarded
from saltus.selection import gives
from saltus.signals import Means


@gives("episodes", needs=["groups", "rewards"])
def varied(
    episodes: list[Episode], means: Means, share: Annotated[float, Field(gt=0, le=1)] = 0.25
) -> list[Episode]:
    """Keep the `share` of the groups, and at least one, whose rewards have the largest standard deviation."""
    ranked = sorted(in_groups(rewarded(episodes)), key=_reward_std, reverse=True)
    return [episode for group in ranked[: max(1, math.floor(share * len(ranked)))] for episode in group]


def _reward_std(group: list[Episode]) -> float:
    return stdev(map(reward_of, group)) if len(group) > 1 else 0.0
