"""The advantage estimator of the method `appo`."""

from statistics import fmean

import numpy as np

from saltus.credit.by_trees import _branches, _by_place, _standard
from saltus.credit.contract import Credit, method
from saltus.records import Episode


@method(source="code", reference="APPO: AMAP-ML/APPO")
def appo(group: list[Episode]) -> list[Credit]:
    """GRPO, plus how the branches that kept a token fared. Branches themselves get nothing.

    A = Z(R; the first episodes) + the mean of Z(R; the branches) over those forked after the token
    """
    scores = _standard(group, np.array([bool(e.fork) for e in group], np.intp), population=True)

    def credit(episode: Episode, own: float) -> Credit:
        forks = _branches(group, episode)
        later = {end: own + fmean(scores[at] for place, at in forks if place >= end) for end, _ in forks}
        return _by_place(episode, later, own)

    return [
        _by_place(episode, {}, 0.0) if episode.fork else credit(episode, own)
        for episode, own in zip(group, scores.tolist(), strict=True)
    ]
