"""One key-value cache for all replies, turns and episodes, held to a budget of tokens."""

from array import array
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from saltus.engine.budgets import Budgets
from saltus.engine.cuda.graphs import DecodingGraphs
from saltus.engine.generation import Generation
from saltus.engine.network import Network
from saltus.engine.store import Store
from saltus.engine.tree import Chain, Nodes, cut, pack
from saltus.engine.trie import Trie
from saltus.records import Ids


class TreeCache:
    """Computes each distinct prefix once.

    The lowest `trunk` layers are frozen. What they make of a node outlives a change of weights, and
    serves training and the reference policy as well as sampling.
    """

    def __init__(self, network: Network, budgets: Budgets, trunk: int = 0, int8: bool = False) -> None:
        self.network, self.budgets, self.trunk, self.int8 = network, budgets, trunk, int8
        self.lender: TreeCache | None = None
        """Has the same frozen layers, and has most likely computed them already."""
        self.clear()

    def clear(self) -> None:
        self.capacity = self.budgets.cache_tokens
        self.trie, self.store = Trie(self.capacity), Store(self.capacity + 1, self.int8)
        self.graphs = DecodingGraphs(self.network, self.store) if self.network.uses_graphs else None
        self.running: dict[Generation, array[int]] = {}
        self.held: dict[int, array[int]] = {}
        """The last path of each live episode, which its next prompt will most likely extend."""
        self.reserved = 0
        """Nodes promised to running replies for the tokens that they may yet write."""

    def weights_changed(self) -> None:
        self.network.packing.version += 1
        if self.trunk:
            np.minimum(self.trie.layers_done, self.trunk, out=self.trie.layers_done)
        else:
            self.clear()

    def admit(self, generation: Generation) -> bool:
        """Start a reply, if there is room for all that it may write."""
        self._grow_to(generation.limit)
        path = self.trie.find(generation.tokens, self.held.get(generation.request.stream))
        if not self._make_room(generation.limit - len(path), path, generation.request.stream):
            return False
        self.trie.extend(path, generation.tokens)
        self.running[generation] = path
        self.reserved += generation.limit - len(path)
        return True

    def finish(self, generation: Generation) -> None:
        path = self.held[generation.request.stream] = self.running.pop(generation)
        self.trie.touch(path)
        self.reserved -= generation.limit - len(path)

    def release(self, stream: int) -> None:
        self.held.pop(stream, None)

    def read(self, generations: Sequence[Generation]) -> Tensor:
        """The final hidden state at the last token of each."""
        for generation in generations:
            path = self.running[generation]
            self.reserved -= len(generation.tokens) - len(path)
            self.trie.extend(path, generation.tokens)
        depth_first = sorted(generations, key=lambda generation: generation.tokens)
        paths = [np.array(self.running[generation]) for generation in depth_first]
        self._compute_all(paths)
        last = [self.running[generation][-1] for generation in generations]
        return self.store.read(self.network.layers.stop, self.network.tensor(last))

    def rows_of(self, tokens: list[int]) -> Tensor:
        """The store's rows for a sequence, brought up to date. Right after sampling, most already are."""
        if not tokens:
            return self.network.tensor([])
        self._grow_to(len(tokens))
        [path] = self._insert([tokens], len(tokens))
        self._compute_all([path])
        return self.network.tensor(path)

    def last_states(self, sequences: Sequence[Ids]) -> Tensor | None:
        """The final hidden state at the end of each; `None` without room for them all."""
        self._grow_to(max(map(len, sequences)))
        if (size := len(pack(sequences).tokens)) > self.capacity:
            return None
        paths = self._insert(list(map(list, sequences)), size)
        self._compute_all([paths[at] for at in sorted(range(len(paths)), key=sequences.__getitem__)])
        return self.store.read(self.network.layers.stop, self.network.tensor([path[-1] for path in paths]))

    def trunk_output(self, tokens: Nodes, chains: Sequence[Chain]) -> Tensor | None:
        """What the frozen layers make of the chains' new nodes; `None` without a trunk, or room."""
        if self.lender:
            return self.lender.trunk_output(tokens, chains)
        size = chains[0].start + sum(len(path) - start for path, start in chains)
        if not self.trunk or size > self.capacity:
            return None
        paths = self._insert([tokens[path].tolist() for path, _ in chains], size)
        self._compute(paths, range(self.trunk))
        nodes = np.concatenate([path[start:] for path, (_, start) in zip(paths, chains, strict=True)])
        return self.store.read(self.trunk, self.network.tensor(nodes))

    def _grow_to(self, length: int) -> None:
        """Running out of memory may have lowered the budget below what one sequence needs."""
        if length > self.capacity and not self.running:
            self.budgets.cache_tokens = length
            self.clear()

    def _insert(self, sequences: Sequence[list[int]], size: int) -> list[Nodes]:
        """Give nodes to sequences whose tree has `size` of them. No reply may be running."""
        paths = [self.trie.find(sequence) for sequence in sequences]
        if (short := size - len(np.unique(np.concatenate(paths))) - len(self.trie.free)) > 0:
            self.trie.evict(self.trie.evictable(paths)[:short])
        for path, sequence in zip(paths, sequences, strict=True):
            self.trie.extend(path, sequence)
            self.trie.touch(path)
        return [np.array(path) for path in paths]

    def _compute_all(self, paths: Sequence[Nodes]) -> None:
        if self.trunk:
            self._compute(paths, self.network.layers[: self.trunk])
        self._compute(paths, self.network.layers[self.trunk :])

    @torch.no_grad()
    def _compute(self, paths: Sequence[Nodes], layers: range) -> None:
        """Take every node on `paths` through `layers`, unless it has been."""
        chains = []
        for path in paths:
            if (start := self.trie.first_undone(path, layers.stop)) < len(path):
                self.trie.layers_done[path[start:]] = layers.stop
                chains.append(Chain(path, start))
        for group in cut(chains, self.budgets.batch_tokens):
            if self.graphs and self.graphs.suits(group):
                self.graphs.run(self.trie.tokens, group, layers)
                continue
            index = self.network.tensor(np.concatenate([path[start:] for path, start in group]))
            below = self.store.read(layers.start, index) if layers.start else None
            hidden = self.network.tree(self.trie.tokens, group, layers, below, self.store)
            self.store.write_hidden(layers.stop, index, hidden)

    def _make_room(self, needed: int, path: "array[int]", stream: int) -> bool:
        """Evict what no live episode needs. Failing that, younger episodes give way, the youngest first.

        So the episodes that fit run to their end, in place of all evicting one another at every turn.
        """
        short = needed + self.reserved - len(self.trie.free)
        if short <= 0:
            return True
        # With nothing running, waiting would free nothing, so even older episodes give way.
        yielding = sorted(other for other in self.held if other > stream or not self.running)
        held = {other: path for other, path in self.held.items() if other != stream}
        while len(spare := self.trie.evictable([path, *self.running.values(), *held.values()])) < short:
            if not yielding:
                return False
            held.pop(yielding.pop(), None)
        self.held = held
        self.trie.evict(spare[: max(short, self.capacity // 16)])  # Some more, to search less often.
        return True
