"""What a search index is."""

from typing import NamedTuple, Protocol


class Hit(NamedTuple):
    id: str
    score: float


class Index(Protocol):
    def search(self, query: str, k: int) -> list[Hit]:
        """At most `k` documents, best first. One that has nothing to do with the query is left out."""
