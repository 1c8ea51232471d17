"""Methods that give weights for imitation, which are never negative, in place of advantages."""

from saltus.credit.contract import method
from saltus.records import Episode


@method(needs_reward=False, weighs=True)
def uniform(group: list[Episode]) -> list[float]:
    """A weight of 1 for every step, with or without a reward: for imitation, and for losses over pairs."""
    return [1.0] * len(group)
