"""A penalty for episodes that are cut off, which would otherwise dodge step costs and negative rewards."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

from saltus.records import Episode
from saltus.rollout.hooks import STOPPED
from saltus.rollout.played import reward_of, rewarded, with_metadata

CHARGE = "cut_off_charge"
"""This key of an episode's metadata holds the penalty that was taken off its last reward."""


def with_cut_off_penalty(episodes: Sequence[Episode], others: Sequence[Episode] = ()) -> list[Episode]:
    """Give each cut-off episode the lowest return of its environment, in `episodes` or `others`.

    Where no reward is negative, ending early gains nothing, so only a crash loses its return.
    """
    peers = defaultdict(list)
    for episode in rewarded([*episodes, *others]):
        peers[str(episode.metadata.get("env"))].append(episode)
    floors = {
        env: min(map(reward_of, members))
        for env, members in peers.items()
        if any((step.reward or 0) < 0 for episode in members for step in episode.steps)
    }
    return [_penalised(episode, floors.get(str(episode.metadata.get("env")))) for episode in episodes]


def _penalised(episode: Episode, floor: float | None) -> Episode:
    if episode.ending == "crashed":
        floor = min(floor or 0.0, 0.0)
    elif episode.ending not in ("reply_length", "context_length") and not episode.metadata.get(STOPPED):
        return episode
    if floor is None or episode.success or episode.reward is None or episode.reward <= floor:
        return episode
    *earlier, last = episode.steps
    penalty = episode.reward - floor
    episode = replace(episode, steps=(*earlier, replace(last, reward=(last.reward or 0.0) - penalty)))
    return with_metadata(episode, {CHARGE: episode.metadata.get(CHARGE, 0.0) + penalty})
