"""ArCHer's actor trains on fresh actions at states from the critic's replay buffer."""

from pydantic import PositiveInt

from saltus.records import Episode
from saltus.selection import gives
from saltus.selection.resampling import resample_actions
from saltus.signals import Means


@gives("episodes", needs=["critic"])
def replayed(episodes: list[Episode], means: Means, states: PositiveInt = 256) -> list[Episode]:
    """Sample one action at each of `states` states from the replay buffer, or without one, from the batch."""
    return resample_actions(getattr(means.critic, "replay_buffer", ()) or episodes, means, states, tries=1)
