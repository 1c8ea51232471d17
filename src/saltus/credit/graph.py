"""A group as one graph: its states are the nodes, and its steps the edges."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from saltus.credit import steps, tree
from saltus.credit.contract import Floats, Ints
from saltus.credit.matching import match, states
from saltus.credit.normalisation import shares
from saltus.records import Episode


@dataclass(frozen=True, slots=True)
class Graph:
    """An edge list: each array has an entry for each step of the group. `nodes` is the number of states."""

    sources: Ints
    targets: Ints
    is_last: NDArray[np.bool_]
    nodes: int
    weights: Floats
    """Each step's weight, which is 1 / n if n branches hold a copy of it."""

    def solve(self, diagonal: Floats, weights: Floats, totals: Floats) -> Floats:
        """Solve diagonal * x = totals + the sum of weight * x[target] over each node's outgoing edges."""
        from scipy import sparse  # Importing it takes half a second, and most estimators never solve.
        from scipy.sparse.linalg import spsolve

        edges = sparse.csc_array(
            (weights * self.weights, (self.sources, self.targets)), shape=(self.nodes, self.nodes)
        )
        return spsolve(sparse.diags_array(diagonal, format="csc") - edges, totals)

    def node_sums(self, values: Floats | float = 1.0) -> Floats:
        """Sum `values` over the steps taken from each node. By default this counts the visits."""
        return np.bincount(self.sources, values * self.weights, self.nodes).astype(np.float64)

    def node_means(self, values: Floats) -> Floats:
        """Average `values` over the steps taken from each node. A node with no such step gets 0."""
        return self.node_sums(values) / np.maximum(self.node_sums(), 1)


def graph_of(group: list[Episode]) -> Graph:
    """Build the graph of a group, in which equal states are one node."""
    paths = [states(episode) for episode in group]
    # Sources come first, so that their ids are dense, as `normalise` needs.
    ids = match([*(key for path in paths for key in path[:-1]), *(key for path in paths for key in path[1:])])
    sources, targets = ids.reshape(2, -1)
    return Graph(
        sources, targets, steps.remaining(group) == 1, int(ids.max()) + 1, shares(sources, tree.copies(group))
    )
