"""iREPO's preference pairs, from a Bradley-Terry fit to votes on every two episodes of a group."""

import itertools
import math
from statistics import fmean
from typing import Literal

import numpy as np

from saltus.credit.contract import Floats
from saltus.declarations import declare
from saltus.records import Episode
from saltus.rollout.played import in_groups, reward_of, rewarded
from saltus.selection import paired
from saltus.signals import Means, Question
from saltus.signals.transcripts import numbered_steps

CRITERIA = ("gets the task done", "makes fewer mistakes", "wastes fewer steps")


@declare(gives=["pairs"], needs=lambda settings: ["groups", *["rewards"] * (settings["by"] == "reward")])
def voted(
    episodes: list[Episode],
    means: Means,
    by: Literal["judge", "reward"] = "judge",
    criteria: tuple[str, ...] = CRITERIA,
) -> list[Episode]:
    """Pair each group's strongest episode with its weakest. Their gap is the log-odds of the one winning.

    The judge votes on every two episodes, in both orders, on each of `criteria`. With `by = "reward"`, those
    votes all go to the episode with the higher reward.
    """
    groups = in_groups(episodes if by == "judge" else rewarded(episodes))
    votes = [np.zeros((len(group), len(group))) for group in groups]
    matches = [
        (g, a, b) for g, group in enumerate(groups) for a, b in itertools.permutations(range(len(group)), 2)
    ]
    if by == "reward":
        for g, a, b in matches:
            votes[g][a, b] += len(criteria) * (1 + np.sign(reward_of(groups[g][a]) - reward_of(groups[g][b])))
    else:
        questions = [Question(f"Which {criterion}", ("A", "B")) for criterion in criteria]
        texts = [list(map(numbered_steps, group)) for group in groups]
        forms = [(f"Attempt A\n{texts[g][a]}\n\nAttempt B\n{texts[g][b]}", questions) for g, a, b in matches]
        for (g, a, b), answers in zip(matches, means.verdicts(forms), strict=True):
            for [answer] in answers or ():
                votes[g][(a, b) if answer == "A" else (b, a)] += 1
    pairs = []
    for group, strengths in zip(groups, map(fit_strengths, votes), strict=True):
        log_odds = math.log(strengths.max() / strengths.min())
        if log_odds > 1e-6:
            pairs.append((group[strengths.argmax()], group[strengths.argmin()], log_odds))
    return paired(pairs, means)


def fit_strengths(votes: Floats) -> Floats:
    """Fit a Bradley-Terry model by Zermelo's algorithm. `votes[i, j]` counts the votes for i over j."""
    strengths = np.ones(len(votes))
    wins = votes + 0.5 * (1 - np.eye(len(votes)))  # Half a vote each way keeps a unanimous vote finite.
    for _ in range(1000 if len(votes) > 1 else 0):
        previous = strengths
        strengths = wins.sum(1) / ((wins + wins.T) / (previous[:, None] + previous)).sum(1)
        strengths /= fmean(strengths)
        if np.abs(strengths - previous).max() < 1e-8:
            break
    return strengths
