"""The data selection of the method `irepo`."""

import itertools
import math
from statistics import fmean
from typing import Literal

import numpy as np

from saltus.credit.contract import Floats
from saltus.declarations import declare
from saltus.records import Episode
from saltus.rollout.played import in_groups, reward_of, rewarded
from saltus.selection.building import paired
from saltus.signals import Means, Question
from saltus.signals.for_objectives import numbered

CRITERIA = ("gets the task done", "makes fewer mistakes", "wastes fewer steps")


@declare(gives=["pairs"], needs=lambda settings: ["groups", *["rewards"] * (settings["by"] == "reward")])
def voted(
    episodes: list[Episode],
    means: Means,
    by: Literal["judge", "reward"] = "judge",
    criteria: tuple[str, ...] = CRITERIA,
) -> list[Episode]:
    """iREPO: the strongest with the weakest, by votes on every pair. Their gap is the log of the odds.

    The judge votes on each criterion, in both orders. By "reward", those votes all go to the better paid.
    """
    grouped = in_groups(episodes if by == "judge" else rewarded(episodes))
    meetings = [
        (at, *pair) for at, own in enumerate(grouped) for pair in itertools.permutations(range(len(own)), 2)
    ]
    votes = [np.zeros((len(group), len(group))) for group in grouped]
    if by == "reward":
        for at, one, other in meetings:
            lead = np.sign(reward_of(grouped[at][one]) - reward_of(grouped[at][other]))
            votes[at][one, other] += len(criteria) * (1 + lead)
    else:
        questions = [Question(f"Which {criterion}", ("A", "B")) for criterion in criteria]
        forms = [
            (
                f"Attempt A\n{numbered(grouped[at][one])}\n\nAttempt B\n{numbered(grouped[at][other])}",
                questions,
            )
            for at, one, other in meetings
        ]
        for (at, one, other), answers in zip(meetings, means.verdicts(forms), strict=True):
            for [answer] in answers or ():
                votes[at][(one, other) if answer == "A" else (other, one)] += 1
    pairs = []
    for group, found in zip(grouped, map(strengths, votes), strict=True):
        if (gap := math.log(found.max() / found.min())) > 1e-6:
            pairs.append((group[found.argmax()], group[found.argmin()], gap))
    return paired(pairs, means)


def strengths(votes: Floats) -> Floats:
    """Zermelo's fit of the Bradley-Terry model. Half a vote each way keeps unanimous votes finite."""
    votes, found = votes + 0.5 * (1 - np.eye(len(votes))), np.ones(len(votes))
    for _ in range(1000 * (len(votes) > 1)):
        before, found = found, votes.sum(1) / ((votes + votes.T) / (found[:, None] + found)).sum(1)
        found /= fmean(found)
        if np.abs(found - before).max() < 1e-8:
            break
    return found
