"""The advantage estimator of the method `branpo`."""

import numpy as np

from saltus.credit import steps
from saltus.credit.by_trees import SPLIT, _branches, _standard, _whole_number
from saltus.credit.contract import Credit, method
from saltus.credit.episode_level import episode_term
from saltus.credit.pooling import mean, normalise
from saltus.records import Episode


@method(source="code", reference="BranPO: YubaoZhao/BranPO")
def branpo(group: list[Episode]) -> list[Credit]:
    """A prefix is judged by the mean of its suffixes, and a suffix by its own reward.

    A = Z(mean R of its suffixes; the prefixes) before the split, and Z(R; the suffixes) from there on
    The worse of two suffixes, which is the failure or else the longer, never gets more than 0.
    """
    (rewards, magnitudes), lengths, won = steps.totals(group), steps.lengths(group), steps.won(group)
    families = np.arange(len(group))
    splits = np.array([_whole_number(e, SPLIT, max(0, len(e.steps) - 2)) for e in group])
    suffixes = _standard(group)
    for at, episode in enumerate(group):
        for (turn, _, _), other in _branches(group, episode):
            families[other], splits[[at, other]] = at, turn
            worse = min(at, other, key=lambda own: (won[own], -lengths[own]))
            suffixes[worse] = min(suffixes[worse], 0)
    heads = np.flatnonzero((families == np.arange(len(group))) & (splits > 0))
    prefixes = np.zeros(len(group))
    if len(heads):
        means = mean(rewards, families)[heads]
        prefixes[heads] = normalise(means, None, magnitudes[heads])
    in_prefix = steps.turns(group) < splits.repeat(lengths)
    found = np.where(in_prefix, prefixes[families].repeat(lengths), suffixes.repeat(lengths))
    return steps.split(group, found, base=episode_term(group))
