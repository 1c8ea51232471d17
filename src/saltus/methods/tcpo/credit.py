"""TCPO: turn-level credit from a verifier's score at every turn."""

import numpy as np

from saltus.credit import steps
from saltus.credit.contract import Credit, Weight, method
from saltus.credit.episode_level import episode_term
from saltus.credit.normalisation import normalise
from saltus.records import Episode


@method(source="description", reference="arXiv:2608.01667", signals=("score", "counterfactual"))
def tcpo(group: list[Episode], solved: float = 1.0, stay_bonus: Weight = 0.1) -> list[Credit]:
    """A verifier's scores as credit: progress, staying solved, later payoff, and beating fresh tries.

    A_t = Z(retrospective + hindsight + counterfactual; the steps at turn t), with m the best score before t
    retrospective = max(v - m, 0), and once m is `solved`, + stay_bonus while v is too, or else - (m - v)
    hindsight, where v <= m: the best later score, less its mean over the other episodes at turn t

    v is the step's signal `score`, and `solved` is the score from which a task counts as solved.
    """
    scores, turns, lengths = steps.signal(group, "score"), steps.turns(group), steps.lengths(group)
    by_episode = np.split(scores, lengths.cumsum()[:-1])
    best_before = np.concatenate([np.append(0, np.maximum.accumulate(v)[:-1]) for v in by_episode])
    best_after = np.concatenate([np.append(np.maximum.accumulate(v[::-1])[-2::-1], 0) for v in by_episode])
    staying_solved = np.where(scores >= solved, stay_bonus, scores - best_before) * (best_before >= solved)
    retrospective = np.maximum(scores - best_before, 0) + staying_solved
    continues = steps.remaining(group) > 1
    others = np.bincount(turns, continues)[turns] - 1
    baseline = (np.bincount(turns, best_after)[turns] - best_after) / np.maximum(others, 1)
    hindsight = (best_after - baseline) * (continues & (others > 0) & (scores <= best_before))
    credit = retrospective + hindsight + steps.signal(group, "counterfactual")
    advantages = normalise(credit, turns, np.abs(credit) + np.abs(scores))
    return steps.split(group, advantages, base=episode_term(group), matches=turns)
