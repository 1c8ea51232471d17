"""The advantage estimator of the method `tcpo`."""

import numpy as np

from saltus.credit import steps
from saltus.credit.contract import Credit, Weight, method
from saltus.credit.episode_level import episode_term
from saltus.credit.pooling import normalise
from saltus.records import Episode


@method(source="description", reference="arXiv:2608.01667", signals=("score", "counterfactual"))
def tcpo(group: list[Episode], solved: float = 1.0, stay_bonus: Weight = 0.1) -> list[Credit]:
    """A verifier's scores as credit: progress, staying solved, later payoff, and beating fresh tries.

    A_t = Z(retrospective + hindsight + counterfactual; the steps at turn t), with m the best score before t
    retrospective = max(v - m, 0), and once m is `solved`, + stay_bonus while v is too, or else - (m - v)
    hindsight, where v <= m: the best later score, less its mean over the other episodes at turn t
    """
    scores, turns, lengths = steps.signal(group, "score"), steps.turns(group), steps.lengths(group)
    by_episode = np.split(scores, lengths.cumsum()[:-1])
    before = np.concatenate([np.append(0, np.maximum.accumulate(own)[:-1]) for own in by_episode])
    after = np.concatenate([np.append(np.maximum.accumulate(own[::-1])[-2::-1], 0) for own in by_episode])
    keeping = np.where(scores >= solved, stay_bonus, scores - before) * (before >= solved)
    goes_on = steps.left(group) > 1
    others = np.bincount(turns, goes_on)[turns] - 1
    usual = (np.bincount(turns, after)[turns] - after) / np.maximum(others, 1)
    hindsight = (after - usual) * (goes_on & (others > 0) & (scores <= before))
    credit = np.maximum(scores - before, 0) + keeping + hindsight + steps.signal(group, "counterfactual")
    advantages = normalise(credit, turns, np.abs(credit) + np.abs(scores))
    return steps.split(group, advantages, base=episode_term(group), matches=turns)
