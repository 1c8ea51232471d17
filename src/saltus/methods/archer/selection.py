"""The data selection of the method `archer`."""

from pydantic import PositiveInt

from saltus.records import Episode
from saltus.selection.building import gives
from saltus.selection.sampling import _tries
from saltus.signals import Means


@gives("episodes", needs=["critic"])
def replayed(episodes: list[Episode], means: Means, states: PositiveInt = 256) -> list[Episode]:
    """ArCHer: an action at each of some states from all that the critic remembers."""
    return _tries(getattr(means.critic, "replay_buffer", ()) or episodes, means, states, 1)
