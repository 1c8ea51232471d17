"""What the model, as it is now, makes of recorded calls."""

import itertools
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

from saltus.engine.choices import allowed_after
from saltus.engine.head import Head, pick
from saltus.engine.network import Network
from saltus.engine.tree import Nodes
from saltus.records import DEMONSTRATED, Call, Ids


@dataclass(frozen=True)
class Scores:
    """A value for each scored token of some calls, in the calls' order."""

    logprobs: Tensor
    entropies: Tensor | None = None
    values: Tensor | None = None
    """From an engine with a value head, a row for the state before each token. Its `logprobs` are 0."""

    def to(self, device: torch.device) -> "Scores":
        return Scores(*(own if own is None else own.to(device) for own in vars(self).values()))  # type: ignore[arg-type]


def after(ids: Ids) -> Call:
    """A call whose one value is that of the state after `ids`."""
    return Call(ids, (0,), DEMONSTRATED)


def context_of(call: Call) -> Ids:
    """All that must be computed to score a call. What follows its last scored token is left out."""
    return call.prompt + call.reply[: call.scored[-1]]


@dataclass
class _Uses:
    """Scored tokens, and the distinct distributions that they are drawn from."""

    distributions: dict[tuple[int, float, Ids], int] = field(default_factory=dict)
    """Choices and temperature belong to a use of a node, so one node can have several."""
    rows: list[int] = field(default_factory=list)
    columns: list[int] = field(default_factory=list)
    places: list[int] = field(default_factory=list)

    def add(self, place: int, node: int, temperature: float, allowed: Ids, token: int) -> None:
        self.rows.append(self.distributions.setdefault((node, temperature, allowed), len(self.distributions)))
        self.columns.append(allowed.index(token) if allowed else token)
        self.places.append(place)

    def score(self, head: Head, hidden: Tensor, with_entropy: bool) -> Tensor:
        nodes, temperatures, allowed = zip(*self.distributions, strict=True)
        states = hidden.index_select(0, torch.tensor(nodes, device=hidden.device))
        heat = torch.tensor(temperatures, dtype=torch.float32, device=hidden.device)
        rows, columns = torch.tensor([self.rows, self.columns], device=hidden.device)
        if allowed[0]:
            return pick(head.confined(states, heat, allowed), rows, columns, with_entropy)
        return torch.stack(head.score_free(states, heat, rows, columns, with_entropy))


def score(
    calls: Sequence[Call], network: Network, hidden: Tensor, paths: Mapping[Ids, Nodes], with_entropy: bool
) -> Scores:
    """Score `calls`, given hidden states and, for each call's context, its rows among them."""
    if network.value_head:
        values = network.value_head(states_before(calls, hidden, paths))
        return Scores(values.new_zeros(len(values)), values=values)
    head, free, confined = network.head, _Uses(), _Uses()
    place = 0
    for call in calls:
        nodes = paths[context_of(call)][len(call.prompt) - 1 :].tolist()
        temperature = call.temperature or 1.0  # A greedy reply is scored as the plain model sees it.
        for at in call.scored:
            allowed = allowed_after(call.choices, call.reply[:at]) if call.choices else ()
            if (token := call.reply[at]) < 0 and network.vision:
                token = network.vision.placeholder
            (confined if allowed else free).add(place, nodes[at], temperature, allowed, token)
            place += 1
    scores = torch.cat(
        [uses.score(head, hidden, with_entropy) for uses in (free, confined) if uses.rows], dim=1
    )
    logprobs, entropies = scores[:, torch.as_tensor(np.argsort(free.places + confined.places))]
    return Scores(logprobs, entropies if with_entropy else None)


def states_before(calls: Sequence[Call], hidden: Tensor, paths: Mapping[Ids, Nodes]) -> Tensor:
    """The hidden state from which each scored token is predicted."""
    rows = [paths[context_of(call)][len(call.prompt) - 1 + np.array(call.scored)] for call in calls]
    return hidden[torch.as_tensor(np.concatenate(rows), device=hidden.device)]


def places_of(calls: Sequence[Call]) -> list[range]:
    """Where each call's scored tokens stand among those of all."""
    ends = [0, *itertools.accumulate(len(call.scored) for call in calls)]
    return [range(start, end) for start, end in itertools.pairwise(ends)]


def in_order(calls: Sequence[Call], groups: Iterable[tuple[list[int], Scores]]) -> Scores:
    """The scores of groups of calls, put back in the calls' order."""
    (indices, scores), places = zip(*groups, strict=True), places_of(calls)
    order = torch.as_tensor(
        np.argsort([place for group in indices for index in group for place in places[index]])
    )

    def joined(parts: list[Tensor | None]) -> Tensor | None:
        return torch.cat(known)[order] if (known := [part for part in parts if part is not None]) else None

    return Scores(
        torch.cat([part.logprobs for part in scores])[order],
        joined([part.entropies for part in scores]),
        joined([part.values for part in scores]),
    )
