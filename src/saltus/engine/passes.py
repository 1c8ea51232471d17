"""Scoring and training passes over many calls, each within a budget of tokens."""

from collections.abc import Iterator, Mapping, Sequence

import numpy as np
import torch
from torch import Tensor

from saltus.engine import scoring, tree
from saltus.engine.cache import TreeCache
from saltus.engine.rows import RowCache, compute_rows
from saltus.engine.scoring import Scores
from saltus.engine.slice_gradients import Seam
from saltus.engine.store import Store
from saltus.engine.tree import Chain, Nodes, Slice
from saltus.records import Call, Ids

MicroBatch = tuple[list[int], Scores]


def score_at_once(states: TreeCache | RowCache, calls: Sequence[Call], entropy: bool) -> Scores:
    return scoring.score(calls, states.network, *compute_at_once(states, calls), entropy)


def compute_at_once(
    states: TreeCache | RowCache, calls: Sequence[Call]
) -> tuple[Tensor, Mapping[Ids, Nodes]]:
    """Final hidden states, and each context's rows among them."""
    network, contexts = states.network, map(scoring.context_of, calls)
    if isinstance(states, RowCache):
        return compute_rows(network, contexts)
    packed = tree.pack(contexts)
    below = states.trunk_output(packed.tokens, packed.chains)
    layers = None if below is None else network.layers[states.trunk :]
    return _compute(states, packed, layers, below), packed.paths


def _compute(cache: TreeCache, packed: tree.TokenTree, layers: range | None, below: Tensor | None) -> Tensor:
    if torch.is_grad_enabled():
        return cache.network.tree(packed.tokens, packed.chains, layers, below)
    scratch, hidden = Store(len(packed.tokens)), []  # Not the cache's: these may be the reference's states.
    for piece in map(Slice, tree.cut(packed.chains, cache.budgets.batch_tokens)):
        inputs = None if below is None else below[piece.nodes]
        hidden.append(cache.network.tree(packed.tokens, piece.chains, layers, inputs, scratch))
    return torch.cat(hidden)


def score_in_groups(
    states: TreeCache | RowCache, calls: Sequence[Call], entropy: bool, budget: int
) -> Iterator[MicroBatch]:
    """Neighbours in the tree go together. Each group is computed from the root."""
    for group in neighbours(list(map(scoring.context_of, calls)), budget, isinstance(states, TreeCache)):
        yield group, score_at_once(states, [calls[index] for index in group], entropy)


def neighbours(contexts: Sequence[Ids], budget: int, as_tree: bool = True) -> list[list[int]]:
    """The contexts' indices, in groups that each compute at most `budget` tokens, or one context."""
    groups: list[list[int]] = []
    previous: Ids = ()
    size = 0
    for index in sorted(range(len(contexts)), key=contexts.__getitem__):
        context = contexts[index]
        added = len(context) - (
            tree.shared_length(previous, context) if as_tree or context == previous else 0
        )
        if not groups or (added and size + added > budget):
            groups.append([])
            size, added = 0, len(context)
        groups[-1].append(index)
        size, previous = size + added, context
    return groups


def score_in_slices(
    cache: TreeCache, calls: Sequence[Call], entropy: bool, budget: int
) -> Iterator[MicroBatch]:
    """Last slice first; see `seam`. A call is scored in the slice that holds its last node."""
    network, contexts = cache.network, [scoring.context_of(call) for call in calls]
    packed = tree.pack(contexts)
    ends = np.array([packed.paths[context][-1] for context in contexts])
    owed: dict[object, Tensor] = {}
    later_stem = np.empty(0, np.int64)
    for piece in reversed([Slice(chains) for chains in tree.cut(packed.chains, budget)]):
        below = cache.trunk_output(packed.tokens, piece.chains)
        stem = cache.rows_of(packed.tokens[piece.stem].tolist())
        seam = Seam(cache.store, stem, owed, network.tensor(piece.local(later_stem)))
        chains = [Chain(piece.local(path), start) for path, start in piece.chains]
        layers = None if below is None else network.layers[cache.trunk :]
        tokens = np.concatenate([packed.tokens[piece.stem], packed.tokens[piece.nodes]])
        hidden = network.tree(tokens, chains, layers, below, seam=seam)
        hidden = seam.join(network.layers.stop, hidden)
        if indices := np.flatnonzero((piece.nodes.start <= ends) & (ends < piece.nodes.stop)).tolist():
            paths = {contexts[index]: packed.paths[contexts[index]] for index in indices}
            paths = {context: piece.local(path) for context, path in paths.items()}
            own = [calls[index] for index in indices]
            yield indices, scoring.score(own, network, hidden, paths, entropy)
        else:  # It has no loss of its own, but passes on what it is owed.
            hidden.backward(torch.zeros_like(hidden))
        if len(stem) and not seam.left:
            raise RuntimeError("call backward on each micro-batch before asking for the next")
        owed, later_stem = seam.left, piece.stem
