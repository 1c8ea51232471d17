"""nDCG, MRR and recall, as `trec_eval -c` computes them.

The tests compare them with `pytrec_eval`, which is a C++ extension and so is not required at run time.
"""

import math
from collections.abc import Iterable, Mapping, Sequence
from statistics import fmean

from saltus.retrieval.beir import Judgements, Run
from saltus.retrieval.index import Hit

DEPTH = 100
"""The deepest rank that any metric reads."""


def measure(hits: Sequence[Hit], grades: Mapping[str, int]) -> dict[str, float]:
    """The metrics of one query. Ties go to the later id, so that the order in a run file does not matter."""
    ranked = sorted(hits, key=lambda hit: (hit.score, hit.id), reverse=True)
    gains = [max(grades.get(hit.id, 0), 0) for hit in ranked]
    ideal = sorted((grade for grade in grades.values() if grade > 0), reverse=True)
    return {
        "nDCG@10": _dcg(gains[:10]) / (_dcg(ideal[:10]) or 1),
        "MRR@10": next((1 / rank for rank, gain in enumerate(gains[:10], start=1) if gain), 0.0),
        **{f"recall@{k}": sum(map(bool, gains[:k])) / (len(ideal) or 1) for k in (10, DEPTH)},
    }


def means(run: Run, judgements: Judgements) -> dict[str, float]:
    """The mean of each metric over every judged query. A query with no hits scores 0."""
    rows = [measure(run.get(query, ()), grades) for query, grades in judgements.items()]
    return {name: fmean(row[name] for row in rows) for name in rows[0]}


def summary(run: Run, judgements: Judgements) -> dict[str, float]:
    unanswered = sum(not run.get(query) for query in judgements)
    return means(run, judgements) | {"queries": len(judgements), "unanswered": unanswered}


def _dcg(gains: Iterable[int]) -> float:
    return sum(gain / math.log2(rank + 1) for rank, gain in enumerate(gains, start=1))
