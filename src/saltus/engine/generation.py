"""One reply as it is written, a token at a time."""

import math
import random
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from saltus.engine.adapters import Adapter
from saltus.engine.choices import allowed_after, origins_of
from saltus.engine.grammar import Grammar
from saltus.engine.head import Head
from saltus.engine.uncertainty import MEASURES, Enough, measures
from saltus.errors import SaltusError
from saltus.records import FORCED, SAMPLED, Call, Ids

DIVERGED = (
    "the model's probabilities are not finite, so its weights have diverged or are damaged; "
    "go back to an earlier checkpoint, and lower train.learning_rate"
)


@dataclass(frozen=True, slots=True)
class Request:
    """A reply to sample. Temperature is all that shapes the distribution: no top-k, top-p or penalty."""

    prompt: Ids
    seed: int
    max_tokens: int = 256
    temperature: float = 1.0
    """0 takes the likeliest token."""
    choices: tuple[Ids, ...] | None = None
    """Whole replies, each with its end token. `max_tokens` does not cut them."""
    stop: tuple[str, ...] = ()
    """Text that ends a free reply, and stays in it."""
    stream: int = 0
    """The episode that asks, from `Engine.stream`."""
    schema: Mapping[str, Any] | None = None
    """A JSON schema that the reply must fit. Training cannot score that, so its tokens count as forced."""
    adapter: Adapter | None = None
    measure: bool = False
    """Keep each token's uncertainty in the call's `signals`."""
    enough: Enough | None = None
    """It needs `measure`."""

    @property
    def longest_reply(self) -> int:
        return max(map(len, self.choices)) if self.choices else self.max_tokens


class Generation:
    def __init__(self, request: Request, end_tokens: frozenset[int], decode: Callable[[Ids], str]) -> None:
        self.request, self.end_tokens, self.decode = request, end_tokens, decode
        self.tokens = list(request.prompt)
        self.limit = len(request.prompt) + request.longest_reply
        self.logprobs: list[float] = []
        self.measured: dict[str, list[float]] = {name: [] for name in MEASURES if request.measure}
        self.random = random.Random(request.seed)  # Its own, so that its neighbours in a batch do not matter.
        self.allowed: Ids = ()
        self.done = self.cut_off = False
        self.watch: Callable[[Ids], object] | None = None
        self.grammar: Grammar | None = None
        self.tilt: Callable[[Sequence[Generation], Tensor], Tensor] | None = None
        if request.choices:
            self._skip_forced(request.choices)

    @property
    def reply(self) -> Ids:
        return tuple(self.tokens[len(self.request.prompt) :])

    def append(self, token: int, logprob: float, measured: Sequence[float] = ()) -> None:
        self._add(token, logprob, measured)
        if self.grammar:
            for forced in self.grammar.after(token)[: self.limit - len(self.tokens)]:
                self._add(forced)
        if self.request.choices:
            self._skip_forced(self.request.choices)
        elif self.tokens[-1] in self.end_tokens or self._wrote_stop_text():
            self.done = True
        elif len(self.tokens) == self.limit or (self.request.enough and self.request.enough(self.measured)):
            self.done = self.cut_off = True
        if self.watch and not self.done:
            self.watch(self.reply)

    def _add(self, token: int, logprob: float = 0.0, measured: Sequence[float] = ()) -> None:
        self.tokens.append(token)
        self.logprobs.append(logprob)
        for at, values in enumerate(self.measured.values()):
            values.append(measured[at] if measured else 0.0)

    def _skip_forced(self, choices: tuple[Ids, ...]) -> None:
        """Where only one token is allowed the model is not asked; it reads them all in its next pass."""
        while len(allowed := allowed_after(choices, self.reply)) == 1:
            self._add(allowed[0])
        self.allowed, self.done = allowed, not allowed

    def _wrote_stop_text(self) -> bool:
        # A token holds at least a byte, so this tail is long enough.
        return any(text in self.decode(self.reply[-len(text.encode()) - 1 :]) for text in self.request.stop)

    def call(self, version: int) -> Call:
        request, reply = self.request, self.reply
        return Call(
            prompt=request.prompt,
            reply=reply,
            origins=origins_of(reply, request.choices, FORCED if self.grammar else SAMPLED),
            logprobs=tuple(self.logprobs),
            text=self.decode(reply[:-1] if reply[-1] in self.end_tokens else reply),
            temperature=request.temperature,
            choices=request.choices,
            cut_off=self.cut_off,
            adapter=request.adapter.name if request.adapter else None,
            version=version,
            signals={name: tuple(values) for name, values in self.measured.items()},
        )


def draw(generations: Sequence[Generation], hidden: Tensor, head: Head) -> None:
    """Add a token to each, given the hidden state at its last one. The device is read once."""
    confined = [row for row, generation in enumerate(generations) if generation.allowed]
    free = [row for row, generation in enumerate(generations) if not generation.allowed]
    size = head.chunk_rows
    chunks = list(filter(None, [confined, *(free[i : i + size] for i in range(0, len(free), size))]))
    measure = any(generation.measured for generation in generations)
    drawn = [
        _draw_alike([generations[row] for row in rows], hidden[rows] if chunks[1:] else hidden, head, measure)
        for rows in chunks
    ]
    results = torch.cat(drawn).tolist() if drawn else []
    if not all(math.isfinite(total) for total, *_ in results):
        raise SaltusError(DIVERGED)
    for row, (_, column, logprob, *measured) in zip(confined + free, results, strict=True):
        generation = generations[row]
        token = generation.allowed[int(column)] if generation.allowed else int(column)
        generation.append(token, logprob, measured)


def _draw_alike(generations: Sequence[Generation], hidden: Tensor, head: Head, measure: bool) -> Tensor:
    """A row for each: its total probability, the column drawn, its log-probability, and any measures."""
    allowed = [generation.allowed for generation in generations]
    # In (0, 1], so that neither end of the search can land on a token of probability 0.
    numbers = [
        (g.request.temperature or 1.0, 1 - g.random.random(), not g.request.temperature) for g in generations
    ]
    temperature, uniform, greedy = torch.tensor(numbers, dtype=torch.float32, device=hidden.device).unbind(1)
    logprobs = head.confined(hidden, temperature, allowed) if allowed[0] else head.free(hidden, temperature)
    if grammars := {row: g.grammar for row, g in enumerate(generations) if g.grammar}:
        rows = torch.tensor(list(grammars), device=hidden.device)
        forbidden = torch.stack([grammar.forbidden() for grammar in grammars.values()]).to(hidden.device)
        logprobs[rows] = logprobs[rows].masked_fill(forbidden, -torch.inf).log_softmax(-1)
    if (tilt := generations[0].tilt) and not logprobs.isnan().any():
        logprobs = tilt(generations, logprobs)
    # A GPU adds in parallel, so in float32 its sums could step up at a token of probability 0.
    cumulative = logprobs.exp().cumsum(-1, dtype=torch.float64 if logprobs.is_cuda else None)
    totals = cumulative[:, -1:]
    columns = torch.searchsorted(cumulative, uniform[:, None] * totals).clamp_(max=logprobs.shape[1] - 1)
    if not all(generation.request.temperature for generation in generations):
        columns = torch.where(greedy[:, None] > 0, logprobs.argmax(-1, keepdim=True), columns)
    parts = [totals.float(), columns.float(), logprobs.gather(1, columns)]  # Exact below 2**24 columns.
    return torch.cat([*parts, measures(logprobs)] if measure else parts, 1)
