"""The kernels' description of a token tree: its paths, cut into tiles of queries."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from saltus.engine.tree import Chain

Table = NDArray[np.int32]

MAX_DECODED = 8
"""A chain with at most this many new tokens is decoded: each token is a tile, with its keys split."""


def is_decoded(chain: Chain) -> bool:
    return len(chain.path) - chain.start <= MAX_DECODED


def paths_of(chains: Sequence[Chain]) -> Table:
    return np.concatenate([path for path, _ in chains], dtype=np.int32)


def tiles_of(chains: Sequence[Chain], size: int, wanted: Sequence[bool]) -> Table:
    """Cut the `wanted` chains into tiles of up to `size` queries, a row each, as `kernels` describes.

    The costliest come first, so that no long one is left running at the end of a launch.
    """
    tiles, row, offset = [], 0, 0
    for (path, start), is_wanted in zip(chains, wanted, strict=True):
        for position in range(start, len(path), size) if is_wanted else ():
            tiles.append((row + position - start, min(size, len(path) - position), offset, position))
        row, offset = row + len(path) - start, offset + len(path)
    return np.array(sorted(tiles, key=lambda tile: -tile[3]), np.int32).reshape(-1, 4)


def descendants_of(chains: Sequence[Chain]) -> Table:
    """Tabulate each node's last descendant, and its depth. Nodes must be numbered depth first."""
    table = np.zeros((2, int(chains[-1].path[-1]) + 1), np.int32)
    for path, _ in chains:
        table[0, path], table[1, path] = path[-1], np.arange(len(path))
    return table
