"""The data selection of the method `dpo`."""

from collections.abc import Sequence

from pydantic import PositiveInt

from saltus.records import Episode
from saltus.rollout.played import in_groups, reward_of, rewarded
from saltus.selection.building import Pair, gives, paired
from saltus.signals import Means


def extremes(episodes: Sequence[Episode], count: int) -> list[Pair]:
    """In each group the best with the worst, the second best with the second worst, and so on."""
    pairs = []
    for group in in_groups(rewarded(episodes)):
        ranked = sorted(group, key=reward_of)
        pairs += [
            (a, b, reward_of(a) - reward_of(b)) for a, b in zip(ranked[::-1][:count], ranked, strict=False)
        ]
    return [pair for pair in pairs if pair[2] > 0]


@gives("pairs", needs=["groups", "rewards"])
def best_and_worst(episodes: list[Episode], means: Means, pairs: PositiveInt = 1) -> list[Episode]:
    """By reward. A file of preferences pays 1 to the chosen and 0 to the rejected."""
    return paired(extremes(episodes, pairs), means)
