"""A group as one graph: its states are the nodes, and its steps the edges."""

from collections import defaultdict, deque
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
from numpy.typing import NDArray

from saltus.credit import steps, tree
from saltus.credit.contract import Floats, Ints
from saltus.credit.matching import match, states
from saltus.credit.pooling import shares
from saltus.records import Episode


@dataclass(frozen=True, slots=True)
class Graph:
    """Each array has an entry for each step."""

    sources: Ints
    targets: Ints
    is_last: NDArray[np.bool_]
    nodes: int
    weights: Floats
    """What a step counts for: less than 1 if branches hold copies of it."""

    @classmethod
    def union(cls, graphs: Sequence[Self]) -> Self:
        """Side by side, with no node in common."""
        offsets = np.cumsum([0, *(graph.nodes for graph in graphs)])
        shifts = offsets[:-1].repeat([len(graph.sources) for graph in graphs])
        return cls(
            np.concatenate([graph.sources for graph in graphs]) + shifts,
            np.concatenate([graph.targets for graph in graphs]) + shifts,
            np.concatenate([graph.is_last for graph in graphs]),
            int(offsets[-1]),
            np.concatenate([graph.weights for graph in graphs]),
        )

    def solve(self, diagonal: Floats, weights: Floats, totals: Floats) -> Floats:
        """The x for which diagonal * x = totals + the sum of weight * x[target] over each node's edges."""
        from scipy import sparse  # Half a second that the other methods need not pay.
        from scipy.sparse.linalg import spsolve

        edges = sparse.csc_array(
            (weights * self.weights, (self.sources, self.targets)), shape=(self.nodes, self.nodes)
        )
        return spsolve(sparse.diags_array(diagonal, format="csc") - edges, totals)

    def node_sums(self, values: Floats | float = 1.0) -> Floats:
        """For each node, the sum of `values` over the steps taken there; by default, their number."""
        return np.bincount(self.sources, values * self.weights, self.nodes).astype(np.float64)

    def node_means(self, values: Floats) -> Floats:
        """For each node, the mean of `values` over the steps taken there; 0 if none was."""
        return self.node_sums(values) / np.maximum(self.node_sums(), 1)


def graph_of(group: list[Episode]) -> Graph:
    paths = [states(episode) for episode in group]
    # Sources come first, so that their ids are dense, as the functions of `pooling` need.
    ids = match([*(key for path in paths for key in path[:-1]), *(key for path in paths for key in path[1:])])
    sources, targets = ids.reshape(2, -1)
    return Graph(
        sources, targets, steps.left(group) == 1, int(ids.max()) + 1, shares(sources, tree.copies(group))
    )


def distances_to(goal: int, sources: Ints, targets: Ints) -> Floats:
    """The fewest edges from each node to the last, `goal`; one beyond the farthest if there is no way."""
    before = defaultdict(list)
    for source, target in zip(sources.tolist(), targets.tolist(), strict=True):
        before[target].append(source)
    found, frontier = {goal: 0}, deque([goal])
    while frontier:
        node = frontier.popleft()
        for source in before[node]:
            if source not in found:
                found[source] = found[node] + 1
                frontier.append(source)
    distances = np.full(goal + 1, max(found.values()) + 1.0)
    distances[list(found)] = list(found.values())
    return distances
