"""How good a ranking is, as `trec_eval -c` counts it."""

import math
from collections.abc import Iterable, Mapping, Sequence
from statistics import fmean

from saltus.retrieval.beir import Judgements, Run
from saltus.retrieval.index import Hit

DEPTH = 100
"""The deepest rank that any measure reads."""


def measure(hits: Sequence[Hit], grades: Mapping[str, int]) -> dict[str, float]:
    """Of one query. Ties go to the later id, so that the order in a run file does not matter."""
    ranked = sorted(hits, key=lambda hit: (hit.score, hit.id), reverse=True)
    gains = [max(grades.get(hit.id, 0), 0) for hit in ranked]
    ideal = sorted((grade for grade in grades.values() if grade > 0), reverse=True)
    return {
        "nDCG@10": _discounted(gains[:10]) / (_discounted(ideal[:10]) or 1),
        "MRR@10": next((1 / rank for rank, gain in enumerate(gains[:10], start=1) if gain), 0.0),
        **{f"recall@{k}": sum(map(bool, gains[:k])) / (len(ideal) or 1) for k in (10, DEPTH)},
    }


def means(run: Run, judgements: Judgements) -> dict[str, float]:
    """Over every judged query. One for which nothing was found scores 0."""
    rows = [measure(run.get(query, ()), grades) for query, grades in judgements.items()]
    return {name: fmean(row[name] for row in rows) for name in rows[0]}


def summary(run: Run, judgements: Judgements) -> dict[str, float]:
    unanswered = sum(not run.get(query) for query in judgements)
    return means(run, judgements) | {"queries": len(judgements), "unanswered": unanswered}


def _discounted(gains: Iterable[int]) -> float:
    return sum(gain / math.log2(rank + 1) for rank, gain in enumerate(gains, start=1))
