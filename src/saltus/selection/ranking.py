"""Pairs of the episodes of a group."""

import itertools
import math
from collections.abc import Sequence
from statistics import fmean
from typing import Literal

import numpy as np
from pydantic import PositiveInt

from saltus.credit.contract import Floats
from saltus.credit.steps import succeeded
from saltus.records import Episode
from saltus.rollout.played import calls_of, decided, in_groups, reward_of, rewarded
from saltus.selection.building import Pair, gives, paired
from saltus.signals import Means, Question
from saltus.signals.for_objectives import numbered
from saltus.signals.rescoring import mean_logprobs

CRITERIA = ("gets the task done", "makes fewer mistakes", "wastes fewer steps")


def extremes(episodes: Sequence[Episode], count: int) -> list[Pair]:
    """In each group the best with the worst, the second best with the second worst, and so on."""
    pairs = []
    for group in in_groups(rewarded(episodes)):
        ranked = sorted(group, key=reward_of)
        pairs += [
            (a, b, reward_of(a) - reward_of(b)) for a, b in zip(ranked[::-1][:count], ranked, strict=False)
        ]
    return [pair for pair in pairs if pair[2] > 0]


@gives("pairs", needs=["groups"])
def best_and_worst(episodes: list[Episode], means: Means, pairs: PositiveInt = 1) -> list[Episode]:
    """By reward. A file of preferences pays 1 to the chosen and 0 to the rejected."""
    return paired(extremes(episodes, pairs), means)


@gives("pairs", needs=["groups"])
def contrast(episodes: list[Episode], means: Means) -> list[Episode]:
    """RoseRAG: the success that the model finds least likely, with the failure that it finds likeliest."""
    episodes = [episode for episode in episodes if any(map(decided, episode.steps))]
    replies = list(map(calls_of, episodes))
    likelihood = dict(zip(map(id, episodes), mean_logprobs(means.arena.engine, replies), strict=True))
    pairs = []
    for group in in_groups(episodes):
        ranked = sorted(group, key=lambda own: likelihood[id(own)])
        right, wrong = ([own for own in ranked if succeeded(own) == side] for side in (True, False))
        pairs += [(right[0], wrong[-1], 1.0)] if right and wrong else []
    return paired(pairs, means)


@gives("pairs", needs=["groups"])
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
