"""A causal language model as a sparse encoder: a weight for each entry of its vocabulary."""

import itertools
import logging
import threading
import unicodedata
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from scipy import sparse
from torch import Tensor

from saltus.engine import loading, probe
from saltus.engine.attention import TreePass
from saltus.engine.cpu_threads import THREADS
from saltus.engine.network import Network
from saltus.engine.tree import Chain
from saltus.errors import SaltusError
from saltus.records import Ids
from saltus.retrieval.pooling import term_weights
from saltus.retrieval.settings import Compute, Encoding

log = logging.getLogger("saltus")


class Trunks:
    """What the frozen layers made of each row, for as many rows as fit."""

    def __init__(self, gigabytes: float = 0) -> None:
        self.room = gigabytes * 2**30
        self.states: dict[Ids, Tensor] = {}

    def keep(self, row: Ids, states: Tensor) -> None:
        if states.nbytes <= self.room:
            self.room -= states.nbytes
            self.states[row] = states.to("cpu", copy=True)


class Encoder:
    """It takes over `model`, which is the plain model with any adapter inside it.

    Texts go through it end to end in one row, each attending only to itself, so there is no padding.
    """

    def __init__(
        self, model: Any, tokenizer: Any, settings: Encoding, compute: Compute, frozen_layers: int = 0
    ) -> None:
        THREADS.limit()
        device = loading.choose_device(compute.device)
        on_cuda, recompute = device.type == "cuda", compute.checkpoint_activations
        precision = loading.choose_precision(compute.dtype, device)
        self.network = Network(model.to(device), precision, on_cuda if recompute is None else recompute)
        self.tokenizer, self.settings, self.frozen_layers = tokenizer, settings, frozen_layers
        self.batch_tokens = compute.batch_tokens or (16384 if on_cuda else 4096)
        self.trunks = Trunks()
        self.identity = ""
        """Of a saved retriever: what an index records of the encoder that built it."""
        self._lock, self._warned = threading.Lock(), set[str]()
        # A model's first position is its attention sink, and says nothing of the text.
        self._start = tokenizer.eos_token_id if tokenizer.bos_token_id is None else tokenizer.bos_token_id
        if self._start is None:
            raise SaltusError("the tokenizer has neither a start nor an end token; choose another model.name")
        longest = max(settings.query_tokens, settings.document_tokens) * (1 + (settings.variant == "echo"))
        self.check_length(longest, "encoder.query_tokens or encoder.document_tokens")
        probe.check_head(self.network)
        self._obstacle = probe.why_not_tree(self.network, 0)
        self.network.use_tree_attention(not self._obstacle)
        if self._obstacle and settings.variant == "bidirectional":
            raise SaltusError(
                f"{type(model).__name__} cannot be made bidirectional, because {self._obstacle}; "
                "set encoder.variant=echo"
            )
        if self._obstacle:
            log.warning("%s reads one text at a time, because %s", type(model).__name__, self._obstacle)

    def check_length(self, tokens: int, keys: str) -> None:
        if tokens >= (most := getattr(self.network.config, "max_position_embeddings", None) or np.inf):
            raise SaltusError(f"the model reads {most} tokens at most, not {tokens + 1}; lower {keys}")

    def tokenize(self, texts: Sequence[str], most: int | None = None, key: str = "") -> list[Ids]:
        """Each text's first `most` tokens. The setting `key` is named if any is cut."""
        texts = [unicodedata.normalize("NFC", text).encode(errors="replace").decode() for text in texts]
        found = self.tokenizer(texts, add_special_tokens=False, split_special_tokens=True, verbose=False)
        if most and key not in self._warned and max(map(len, found["input_ids"])) > most:
            self._warned.add(key)
            log.warning("only the first %d tokens of a longer text are read; %s sets that", most, key)
        return [tuple(tokens[:most]) for tokens in found["input_ids"]]

    def row(self, tokens: Ids, copies: int = 1) -> Ids:
        return (self._start, *tokens * copies)

    def batches(self, texts: Sequence[Ids]) -> Iterator[Sequence[Ids]]:
        """The texts in order, in runs that fit one pass."""
        first, size, copies = 0, 0, 1 + (self.settings.variant == "echo")
        for at, tokens in enumerate(texts):
            size += (own := 1 + copies * len(tokens))
            if size > self.batch_tokens and at > first:
                yield texts[first:at]
                first, size = at, own
        yield texts[first:]

    def weights(self, texts: Sequence[Ids]) -> Tensor:
        """A row of term weights for each text, from one pass."""
        rows = [self.row(tokens, 1 + (self.settings.variant == "echo")) for tokens in texts]
        states = self.states(rows, self.settings.variant == "bidirectional")
        pooled = [own[len(own) - len(tokens) :] for own, tokens in zip(states, texts, strict=True)]
        return term_weights(self.network.head, torch.cat(pooled), list(map(len, texts)), self.settings.margin)

    def states(self, rows: Sequence[Ids], both_ways: bool = False) -> Sequence[Tensor]:
        """Each row's final hidden states."""
        if self._obstacle:
            return [self.network.row(row) for row in rows]
        hidden = torch.cat(self.trunk_states(rows)) if self.frozen_layers else None
        return self._pass(rows, self.network.layers[self.frozen_layers :], hidden, both_ways)

    @torch.no_grad()
    def trunk_states(self, rows: Sequence[Ids]) -> list[Tensor]:
        known, made = self.trunks.states, {}
        if new := [row for row in dict.fromkeys(rows) if row not in known]:
            made = dict(zip(new, self._pass(new, range(self.frozen_layers)), strict=True))
        for row, states in made.items():
            self.trunks.keep(row, states)
        return [made[row] if row in made else known[row].to(self.network.device) for row in rows]

    def _pass(
        self, rows: Sequence[Ids], layers: range, hidden: Tensor | None = None, both_ways: bool = False
    ) -> Sequence[Tensor]:
        network, lengths, tokens = self.network, list(map(len, rows)), np.concatenate(rows)
        if network.device.type == "cpu":
            THREADS.follow_load()
        if not both_ways:
            spans = itertools.pairwise(np.cumsum([0, *lengths]))
            chains = [Chain(np.arange(*span), 0) for span in spans]
            return network.tree(tokens, chains, layers, hidden).split(lengths)
        with network.autocast():
            output = network.decoder(
                input_ids=network.tensor(tokens)[None],
                position_ids=network.tensor(np.concatenate(list(map(np.arange, lengths))))[None],
                use_cache=False,
                tree=TreePass(partial(_attend_both_ways, lengths), layers, hidden),
            )
        return output.last_hidden_state[0].split(lengths)

    def queries(self, texts: Sequence[str]) -> sparse.csr_array:
        tokens = self.tokenize(texts, self.settings.query_tokens, "encoder.query_tokens")
        return self._encode([[own] for own in tokens], self.settings.query_terms)

    def documents(self, texts: Sequence[str], tell: Callable[[int], None] | None = None) -> sparse.csr_array:
        """`tell` is given the number of texts done so far."""
        size = self.settings.document_tokens
        tokens = self.tokenize(texts, size * self.settings.pieces, "encoder.pieces")
        pieces = [[own[at : at + size] for at in range(0, len(own) or 1, size)] for own in tokens]
        return self._encode(pieces, self.settings.document_terms, tell)

    @torch.no_grad()
    def _encode(
        self, texts: list[list[Ids]], terms: int | None, tell: Callable[[int], None] | None = None
    ) -> sparse.csr_array:
        def vectors() -> Iterator[Tensor]:
            for batch in self.batches([piece for pieces in texts for piece in pieces]):
                with self._lock:
                    weights = self.weights(batch).cpu()
                if not weights.isfinite().all():
                    raise SaltusError("the encoder's output is not finite; try engine.dtype=float32")
                yield from weights

        stream, rows = vectors(), []
        for pieces in texts:
            vector = torch.stack([next(stream) for _ in pieces]).amax(0)
            if terms and terms < len(vector):
                vector = torch.zeros_like(vector).scatter_(0, *reversed(vector.topk(terms)))
            rows.append(sparse.csr_array(vector[None].numpy()))
            if tell:
                tell(len(rows))
        return sparse.vstack(rows, format="csr")


def _attend_both_ways(
    lengths: list[int],
    query: Tensor,
    key: Tensor,
    value: Tensor,
    scale: float,
    window: int | None,
    softcap: float | None,
) -> Tensor:
    """Each text sees all of itself, or a window to either side. States are [token, head, width]."""
    key, value = (states.repeat_interleave(query.shape[1] // key.shape[1], 1) for states in (key, value))
    outputs = []
    for queries, keys, values in zip(
        *(states.transpose(0, 1).split(lengths, 1) for states in (query, key, value)), strict=True
    ):
        scores = (queries @ keys.mT).float() * scale
        if softcap:
            scores = torch.tanh(scores / softcap) * softcap
        if window:
            places = torch.arange(keys.shape[1], device=keys.device)
            scores = scores.masked_fill((places[:, None] - places).abs() > window, -torch.inf)
        outputs.append((scores.softmax(-1).to(values.dtype) @ values).transpose(0, 1))
    return torch.cat(outputs)
