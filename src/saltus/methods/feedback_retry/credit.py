"""Advantages within a round of tries, and across rounds."""

import numpy as np

from saltus.credit import steps
from saltus.credit.contract import Floats, Weight, method
from saltus.credit.episode_level import standardised_rewards
from saltus.credit.normalisation import mean, normalise
from saltus.credit.steps import metadata_int
from saltus.records import Episode

RETRY = "retry"
"""The key in `Episode.metadata` for the number of rounds that failed before the episode."""


@method(source="description", reference="multi-turn feedback-guided RL")
def feedback_retry(group: list[Episode], across: Weight = 1.0) -> Floats:
    """GRPO within each round of tries, plus `across` times that round's gain over the task's mean.

    A = Z(R; its round) + across * (the mean R of its round - the mean R of all)
    """
    rounds = np.unique([metadata_int(episode, RETRY, 0) for episode in group], return_inverse=True)[1]
    rewards, magnitudes = steps.totals(group)
    gains = normalise(mean(rewards, rounds), None, magnitudes, divide_by_std=False)
    return standardised_rewards(group, rounds) + across * gains
