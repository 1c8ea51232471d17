"""The interface of a search index, and the score fusion of two indexes."""

from collections import defaultdict
from typing import NamedTuple, Protocol

FUSED_DEPTH = 100
"""The least number of hits that fusion takes from each index."""


class Hit(NamedTuple):
    id: str
    score: float


class Index(Protocol):
    def search(self, query: str, k: int) -> list[Hit]:
        """At most `k` documents, best first. A document that does not match the query at all is left out."""


class Fused:
    """An `Index` that adds min-max scaled scores: the best is 1, and the first past the depth is 0."""

    def __init__(self, lexical: Index, learned: Index, lexical_share: float) -> None:
        self._shares = ((lexical, lexical_share), (learned, 1 - lexical_share))

    def search(self, query: str, k: int) -> list[Hit]:
        scores: dict[str, float] = defaultdict(float)
        depth = max(k, FUSED_DEPTH)
        for index, share in self._shares:
            hits = index.search(query, depth + 1)
            floor = hits.pop().score if len(hits) > depth else 0.0
            for name, score in hits:
                span = hits[0].score - floor
                scores[name] += share * ((score - floor) / span if span else 1)
        return sorted(map(Hit._make, scores.items()), key=lambda hit: -hit.score)[:k]
