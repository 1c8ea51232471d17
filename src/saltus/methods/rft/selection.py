"""The data selection of the method `rft`."""

from pydantic import PositiveInt

from saltus.credit.steps import succeeded
from saltus.declarations import declare
from saltus.records import Episode
from saltus.rollout.played import in_groups
from saltus.signals import Means


@declare(needs=["successes"])
def successes(episodes: list[Episode], means: Means, most: PositiveInt | None = None) -> list[Episode]:
    """Rejection sampling: each distinct success, or the `most` shortest of each group."""
    kept = []
    for group in in_groups(episodes):
        distinct = {
            tuple(step.action for step in own.steps): own for own in reversed(group) if succeeded(own)
        }
        kept += sorted(distinct.values(), key=lambda own: len(own.steps))[:most]
    return kept
