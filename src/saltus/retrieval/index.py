"""What a search index is, and two of them as one."""

from collections import defaultdict
from typing import NamedTuple, Protocol

FUSED_DEPTH = 100
"""How far down each ranking is read, at least."""


class Hit(NamedTuple):
    id: str
    score: float


class Index(Protocol):
    def search(self, query: str, k: int) -> list[Hit]:
        """At most `k` documents, best first. One that has nothing to do with the query is left out."""


class Fused:
    """An `Index` that adds scores, each scaled so that its best is 1 and the first past the depth is 0."""

    def __init__(self, lexical: Index, learned: Index, lexical_share: float) -> None:
        self._shares = ((lexical, lexical_share), (learned, 1 - lexical_share))

    def search(self, query: str, k: int) -> list[Hit]:
        scores: dict[str, float] = defaultdict(float)
        depth = max(k, FUSED_DEPTH)
        for index, share in self._shares:
            hits = index.search(query, depth + 1)
            floor = hits.pop().score if len(hits) > depth else 0.0
            for name, score in hits:
                scores[name] += share * ((score - floor) / span if (span := hits[0].score - floor) else 1)
        return sorted(map(Hit._make, scores.items()), key=lambda hit: -hit.score)[:k]
