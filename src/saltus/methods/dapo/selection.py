"""The data selection of the method `dapo`."""

from saltus.methods.dapo.source import mixed_groups
from saltus.records import Episode
from saltus.selection.building import gives
from saltus.signals import Means


@gives("episodes", needs=["groups", "outcomes"])
def mixed(episodes: list[Episode], means: Means) -> list[Episode]:
    """DAPO: the first `rollout.tasks` groups that have both a success and a failure."""
    return [own for group in mixed_groups(episodes)[: means.arena.settings.tasks] for own in group]
