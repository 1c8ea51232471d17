"""Preference pairs from the rewards within each group."""

from collections.abc import Sequence

from pydantic import PositiveInt

from saltus.records import Episode
from saltus.rollout.played import in_groups, reward_of, rewarded
from saltus.selection.common import Pair, gives, paired
from saltus.signals import Means


def extreme_pairs(episodes: Sequence[Episode], count: int) -> list[Pair]:
    """In each group, pair the best with the worst, the second best with the second worst, and so on."""
    pairs = []
    for group in in_groups(rewarded(episodes)):
        ranked = sorted(group, key=reward_of)
        for better, worse in zip(ranked[::-1][:count], ranked, strict=False):
            if reward_of(better) > reward_of(worse):
                pairs.append((better, worse, reward_of(better) - reward_of(worse)))
    return pairs


@gives("pairs", needs=["groups", "rewards"])
def best_and_worst(episodes: list[Episode], means: Means, pairs: PositiveInt = 1) -> list[Episode]:
    """Make up to `pairs` pairs in each group by reward, from the extremes inwards. Ties make no pair.

    A file of preferences gives the chosen reply a reward of 1, and the rejected one 0.
    """
    return paired(extreme_pairs(episodes, pairs), means)
