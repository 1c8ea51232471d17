"""Replay ARPO's replay buffer, which gives a failed group an earlier success."""

import json
from dataclasses import replace
from statistics import fmean, pstdev

from pydantic import NonNegativeFloat, PositiveInt

from saltus.engine.models import image_tokens
from saltus.logs.decoding import decode
from saltus.logs.encoding import encode
from saltus.logs.writing import as_line
from saltus.records import Episode
from saltus.rollout.played import in_groups, reward_of, rewarded, with_metadata
from saltus.selection.common import gives, with_current_logprobs
from saltus.signals import Means

BUFFERS = "past_successes"
"""The key of the memory for each task's replay buffer, oldest first, as log lines, which copy cheaply."""
REPLAYED = "replayed"
"""The key of `Episode.metadata` for a replayed episode's original id."""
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

    A group failed if its mean reward is under `below`, and its population std under `spread`. Each task's
    replay buffer keeps its last `size` episodes with a reward over `above`.
    """
    buffers: dict[str, list[str]] = means.memory.setdefault(BUFFERS, {})
    replaced, successes = [], []
    for group in in_groups(rewarded(episodes)):
        first, rewards = group[0], list(map(reward_of, group))
        failed = len(group) > 1 and fmean(rewards) < below and pstdev(rewards) < spread
        if failed and first.metadata.get(MAY_REPLAY, True) and buffers.get(first.task_id):
            past = decode(json.loads(means.draw.choice(buffers[first.task_id])), set())
            replaced.append(id(first))
            successes.append(
                replace(
                    with_metadata(past, {REPLAYED: past.id}), id=f"{first.id}/replayed", group=first.group
                )
            )
    for episode in rewarded(episodes):
        if reward_of(episode) > above:
            buffers[episode.task_id] = [*buffers.get(episode.task_id, ()), as_line(encode(episode))][-size:]
    image_tokens.add_all(successes)  # A resumed run has not seen their images.
    # They are scored anew: with their old log-probabilities, the PPO clip would zero their gradient.
    replays = dict(zip(replaced, with_current_logprobs(successes, means), strict=True))
    return [replays.get(id(episode), episode) for episode in episodes]
