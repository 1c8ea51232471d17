"""Ending early must not pay, as it would where steps cost something or a loss is punished."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

from saltus.records import Episode
from saltus.rollout.hooks import STOPPED
from saltus.rollout.played import noted, reward_of, rewarded

CHARGE = "cut_off_charge"
"""In the metadata: what was taken off the last step's reward."""


def charged(episodes: Sequence[Episode], others: Sequence[Episode] = ()) -> list[Episode]:
    """Each episode that was cut off gets the lowest return of its environment, here or among `others`.

    Where no reward is negative, nothing is saved by ending early, so only a crash loses what it earned.
    """
    peers = defaultdict(list)
    for episode in rewarded([*episodes, *others]):
        peers[str(episode.metadata.get("env"))].append(episode)
    floors = {
        env: min(map(reward_of, own))
        for env, own in peers.items()
        if any((step.reward or 0) < 0 for episode in own for step in episode.steps)
    }
    return [_charged(episode, floors.get(str(episode.metadata.get("env")))) for episode in episodes]


def _charged(episode: Episode, floor: float | None) -> Episode:
    if episode.ending == "crashed":
        floor = min(floor or 0.0, 0.0)
    elif episode.ending not in ("reply_length", "context_length") and not episode.metadata.get(STOPPED):
        return episode
    if floor is None or episode.success or episode.reward is None or episode.reward <= floor:
        return episode
    *earlier, last = episode.steps
    charge = episode.reward - floor
    episode = replace(episode, steps=(*earlier, replace(last, reward=(last.reward or 0.0) - charge)))
    return noted(episode, {CHARGE: episode.metadata.get(CHARGE, 0.0) + charge})
