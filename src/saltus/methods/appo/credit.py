"""APPO's advantages: branches score the tokens of the episode that they left."""

from statistics import fmean

import numpy as np

from saltus.credit.contract import Credit, method
from saltus.credit.episode_level import standardised_rewards
from saltus.credit.tree import branches_of, credit_by_segment
from saltus.records import Episode


@method(source="code", reference="APPO: AMAP-ML/APPO")
def appo(group: list[Episode]) -> list[Credit]:
    """GRPO's advantage, plus that of the branches that kept the token. Branches themselves get 0.

    A = Z(R; the roots) + the mean of Z(R; the branches) over those forked after the token
    """
    scores = standardised_rewards(group, np.array([bool(e.fork) for e in group], np.intp), population=True)

    def credit(episode: Episode, score: float) -> Credit:
        forks = branches_of(group, episode)
        spans = {end: score + fmean(scores[i] for place, i in forks if place >= end) for end, _ in forks}
        return credit_by_segment(episode, spans, score)

    return [
        credit_by_segment(episode, {}, 0.0) if episode.fork else credit(episode, score)
        for episode, score in zip(group, scores.tolist(), strict=True)
    ]
