"""The token tree: a prefix tree of sequences, in which each distinct prefix is one node."""

import math
from bisect import bisect_left
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from saltus.records import Ids

Nodes = NDArray[np.int64]


class Chain(NamedTuple):
    """A run of nodes to compute: `path[start:]`. `path[i]` is the node at position `i`."""

    path: Nodes
    start: int

    @property
    def size(self) -> int:
        return len(self.path) - self.start


def new_nodes(chains: Iterable[Chain]) -> Nodes:
    return np.concatenate([path[start:] for path, start in chains])


@dataclass(frozen=True)
class TokenTree:
    """A prefix tree, numbered depth first: its nodes' tokens, its chains, and each sequence's path."""

    tokens: Nodes
    chains: list[Chain]
    paths: dict[Ids, Nodes]


def shared_length(a: Sequence[object], b: Sequence[object]) -> int:
    """Return the length of the common prefix of two tuples, lists or strings."""
    if b[: len(a)] == a:
        return len(a)
    return bisect_left(range(min(len(a), len(b))), True, key=lambda last: a[: last + 1] != b[: last + 1])


def pack(sequences: Iterable[Ids]) -> TokenTree:
    tokens: list[int] = []
    chains, paths = [], {}
    previous: Ids = ()
    path = np.empty(0, np.int64)
    for sequence in sorted(set(sequences)):
        # In sorted order, no earlier sequence shares more with this one than the one just before it.
        first, shared = len(tokens), shared_length(previous, sequence)
        tokens += sequence[shared:]
        path = paths[sequence] = np.concatenate([path[:shared], np.arange(first, len(tokens))])
        chains.append(Chain(path, shared))
        previous = sequence
    return TokenTree(np.array(tokens, np.int64), chains, paths)


def cut(chains: Sequence[Chain], budget: int) -> Iterator[list[Chain]]:
    """Split chains, in order, into the fewest even groups of at most `budget` new nodes."""
    total = sum(chain.size for chain in chains)
    room = size = math.ceil(total / math.ceil(total / budget)) if total else 0
    group: list[Chain] = []
    for path, start in chains:
        while start < len(path):
            end = min(len(path), start + room)
            group.append(Chain(path[:end], start))
            room, start = room - (end - start), end
            if not room:
                yield group
                group, room = [], size
    if group:
        yield group


@dataclass(frozen=True)
class Slice:
    """A run of consecutive nodes. In depth-first order, its only outside ancestors are those of its first."""

    chains: list[Chain]

    @property
    def prefix(self) -> Nodes:
        """The ancestors of the slice's first node."""
        path, start = self.chains[0]
        return path[:start]

    @property
    def nodes(self) -> slice:
        path, start = self.chains[0]
        return slice(int(path[start]), int(self.chains[-1].path[-1]) + 1)

    def local(self, path: Nodes) -> Nodes:
        """Renumber a path so that the prefix comes first, and then the slice."""
        first = self.nodes.start
        return np.where(path < first, np.arange(len(path)), path - first + len(self.prefix))
