"""The states that the graph draws, and that decisions are taken in."""

from bisect import bisect_left
from collections.abc import Hashable, Sequence

from saltus.credit.matching import states
from saltus.credit.state_keys import Key, keyed
from saltus.records import Episode


def paths(group: Sequence[Episode], keys: Sequence[Key] = ()) -> list[list[int]]:
    """For each episode, the node before each step and the one after the last. Ids hold within the group.

    A step that the keys skip stays where it is.
    """
    played = [episode for episode in group if episode.steps]
    keyed_episodes = iter(keyed(played, keys) if keys else ())
    ids: dict[Hashable, int] = {}

    def visited(episode: Episode) -> list[Hashable]:
        if not (keys and episode.steps):
            return states(episode)
        rewritten = next(keyed_episodes)
        known = states(rewritten.episode)
        return [known[bisect_left(rewritten.places, t)] for t in range(len(episode.steps) + 1)]

    return [[ids.setdefault(key, len(ids)) for key in visited(episode)] for episode in group]
