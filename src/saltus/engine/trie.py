"""The nodes of the cache: which prefixes have one, and which to give up when room runs out."""

from array import array
from bisect import bisect_left
from collections.abc import Iterable, Sequence

import numpy as np

from saltus.engine.tree import Nodes

ROOT = -1


class Trie:
    """At most `capacity` nodes, numbered from 0. A node is a token below a parent."""

    def __init__(self, capacity: int) -> None:
        self.children: dict[tuple[int, int], int] = {}
        self.free = list(range(capacity))[::-1]
        self.parents = np.zeros(capacity, np.int64)
        self.tokens = np.zeros(capacity, np.int64)
        self.depths = np.zeros(capacity, np.int64)
        self.layers_done = np.zeros(capacity, np.int64)
        """Through how many layers the stored states of a node hold for the present weights."""
        self.last_used = np.zeros(capacity, np.int64)
        """0 for a free node. A node is used whenever one below it is."""
        self.clock = 1

    def find(self, tokens: Sequence[int], guess: "array[int] | None" = None) -> "array[int]":
        """The path of the longest prefix of `tokens` that has one. What `guess` has right is not walked."""
        path = guess[: self._matched(guess, tokens)] if guess else array("q")
        node = path[-1] if path else ROOT
        for token in tokens[len(path) :]:
            if (node := self.children.get((node, token), ROOT)) == ROOT:
                break
            path.append(node)
        return path

    def _matched(self, guess: "array[int]", tokens: Sequence[int]) -> int:
        """How far an earlier path spells `tokens`. Its nodes may have been evicted and used again since."""
        nodes = np.array(guess[: len(tokens)])
        right = (self.tokens[nodes] == tokens[: len(nodes)]) & (self.last_used[nodes] > 0)
        right &= self.parents[nodes] == np.concatenate([[ROOT], nodes[:-1]])
        return len(nodes) if right.all() else int(right.argmin())

    def extend(self, path: "array[int]", tokens: Sequence[int]) -> None:
        """Grow `path` until it spells `tokens`. The caller has made room, and will `touch` the path."""
        for depth in range(len(path), len(tokens)):
            edge = (path[-1] if path else ROOT, tokens[depth])
            if (node := self.children.get(edge)) is None:
                node = self.children[edge] = self.free.pop()
                self.parents[node], self.tokens[node] = edge
                self.depths[node], self.layers_done[node] = depth, 0
                self.last_used[node] = self.clock
            path.append(node)

    def touch(self, path: "array[int]") -> None:
        """Mark a path as just used. Until then, a path that has grown must be kept from eviction."""
        self.last_used[np.asarray(path)] = self.clock
        self.clock += 1

    def first_undone(self, path: Nodes, layers: int) -> int:
        """The first position on `path` whose node has been through fewer layers than that."""
        return bisect_left(path, True, key=lambda node: self.layers_done[node] < layers)

    def evictable(self, kept: Iterable["array[int]"]) -> Nodes:
        """The nodes on none of the `kept` paths, longest unused first, and each before its parent."""
        spare = self.last_used > 0
        for path in kept:
            spare[np.asarray(path)] = False
        nodes = np.flatnonzero(spare)
        return nodes[np.lexsort((-self.depths[nodes], self.last_used[nodes]))]

    def evict(self, nodes: Nodes) -> None:
        for edge in zip(self.parents[nodes].tolist(), self.tokens[nodes].tolist(), strict=True):
            self.free.append(self.children.pop(edge))
        self.last_used[nodes] = 0
