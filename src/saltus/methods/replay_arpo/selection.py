"""The data selection of the method `replay_arpo`."""

import json
from dataclasses import replace
from statistics import fmean, pstdev

from pydantic import NonNegativeFloat, PositiveInt

from saltus.engine import image_tokens
from saltus.logs.decoding import decode
from saltus.logs.encoding import encode
from saltus.logs.writing import as_line
from saltus.methods.replay_arpo.source import BUFFERS, REPLAYED
from saltus.records import Episode
from saltus.rollout.played import in_groups, noted, reward_of, rewarded
from saltus.selection.building import as_if_fresh, gives
from saltus.signals import Means

MAY_REPLAY = "may_replay"
"""A source sets this to false in the metadata of a group that must stay as it is."""


@gives("episodes", needs=["groups"])
def past_successes(
    episodes: list[Episode],
    means: Means,
    size: PositiveInt = 8,
    above: float = 0.1,
    below: float = 0.2,
    spread: NonNegativeFloat = 0.05,
) -> list[Episode]:
    """Replay ARPO: a group that failed throughout has its first episode replaced by an earlier success.

    It failed if its rewards average `below` that, with a deviation under `spread`. Each task keeps its last
    `size` episodes that earned `above` that.
    """
    buffers: dict[str, list[str]] = means.memory.setdefault(BUFFERS, {})
    places, found = [], []
    for group in in_groups(rewarded(episodes)):
        first, rewards = group[0], list(map(reward_of, group))
        failed = len(group) > 1 and fmean(rewards) < below and pstdev(rewards) < spread
        if failed and first.metadata.get(MAY_REPLAY, True) and (lines := buffers.get(first.task_id)):
            past = decode(json.loads(means.draw.choice(lines)), set())
            places.append(id(first))
            found.append(
                replace(noted(past, {REPLAYED: past.id}), id=f"{first.id}/replayed", group=first.group)
            )
    for episode in rewarded(episodes):
        if reward_of(episode) > above:
            buffers[episode.task_id] = [*buffers.get(episode.task_id, ()), as_line(encode(episode))][-size:]
    image_tokens.add_all(found)  # A resumed run has not met their images.
    # Under their old log-probabilities, the clip would mute them.
    replays = dict(zip(places, as_if_fresh(found, means), strict=True))
    return [replays.get(id(episode), episode) for episode in episodes]
