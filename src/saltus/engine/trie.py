"""The index of the KV cache: which prefixes have a node, and which nodes to evict (least recently used)."""

from array import array
from bisect import bisect_left
from collections.abc import Iterable, Sequence

import numpy as np

from saltus.engine.tree import Nodes

ROOT = -1


class Trie:
    """A prefix tree of at most `capacity` nodes, numbered from 0. A node is a token below a parent."""

    def __init__(self, capacity: int) -> None:
        self.children: dict[tuple[int, int], int] = {}
        self.free = list(range(capacity))[::-1]
        self.parents = np.zeros(capacity, np.int64)
        self.tokens = np.zeros(capacity, np.int64)
        self.depths = np.zeros(capacity, np.int64)
        self.layers_done = np.zeros(capacity, np.int64)
        """For each node, the number of layers whose cached states are valid under the current weights."""
        self.last_used = np.zeros(capacity, np.int64)
        """The time of each node's last use, or 0 if it is free. Using a node uses its ancestors."""
        self.clock = 1

    def find(self, tokens: Sequence[int], guess: "array[int] | None" = None) -> "array[int]":
        """Return the path of the longest cached prefix of `tokens`. `guess` is an earlier, similar path."""
        path = guess[: self._matched(guess, tokens)] if guess else array("q")
        node = path[-1] if path else ROOT
        for token in tokens[len(path) :]:
            node = self.children.get((node, token), ROOT)
            if node == ROOT:
                break
            path.append(node)
        return path

    def _matched(self, guess: "array[int]", tokens: Sequence[int]) -> int:
        """Count how far an earlier path still spells `tokens`. Its nodes may have been evicted and reused."""
        nodes = np.array(guess[: len(tokens)])
        matches = (self.tokens[nodes] == tokens[: len(nodes)]) & (self.last_used[nodes] > 0)
        matches &= self.parents[nodes] == np.concatenate([[ROOT], nodes[:-1]])
        return len(nodes) if matches.all() else int(matches.argmin())

    def extend(self, path: "array[int]", tokens: Sequence[int]) -> None:
        """Grow `path` until it spells `tokens`. The caller has made room, and will `touch` the path."""
        for depth in range(len(path), len(tokens)):
            edge = (path[-1] if path else ROOT, tokens[depth])
            node = self.children.get(edge)
            if node is None:
                node = self.children[edge] = self.free.pop()
                self.parents[node], self.tokens[node] = edge
                self.depths[node], self.layers_done[node] = depth, 0
                self.last_used[node] = self.clock
            path.append(node)

    def touch(self, path: "array[int]") -> None:
        """Mark a path as just used. Until then, a path that has grown must be kept from eviction."""
        self.last_used[np.asarray(path)] = self.clock
        self.clock += 1

    def first_uncomputed(self, path: Nodes, layers: int) -> int:
        """Return the first position on `path` whose node has been through fewer than `layers` layers."""
        return bisect_left(path, True, key=lambda node: self.layers_done[node] < layers)

    def evictable(self, kept: Iterable["array[int]"]) -> Nodes:
        """List the nodes on none of the `kept` paths, least recently used first, each before its parent."""
        spare = self.last_used > 0
        for path in kept:
            spare[np.asarray(path)] = False
        nodes = np.flatnonzero(spare)
        return nodes[np.lexsort((-self.depths[nodes], self.last_used[nodes]))]

    def evict(self, nodes: Nodes) -> None:
        for edge in zip(self.parents[nodes].tolist(), self.tokens[nodes].tolist(), strict=True):
            self.free.append(self.children.pop(edge))
        self.last_used[nodes] = 0
