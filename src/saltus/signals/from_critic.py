"""The signals that come from the stage's critic."""

from collections.abc import Sequence

from saltus.declarations import declare
from saltus.records import Episode
from saltus.signals.means import Means


@declare(needs=["value"])
def value(episodes: list[Episode], means: Means) -> Sequence[Sequence[object]]:
    """Each token gets the critic's value of the state before it."""
    return means.critic.score(episodes)


@declare(needs=["lead"])
def lead(episodes: list[Episode], means: Means) -> Sequence[Sequence[object]]:
    """Each step gets the critic's estimate of its action's advantage, such as Q(s, a) - V(s)."""
    return means.critic.score(episodes)
