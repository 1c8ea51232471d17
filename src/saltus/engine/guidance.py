"""Decoding that a value function steers, while the model stays as it is."""

from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from saltus.aio import gather
from saltus.engine.generation import Generation, Request
from saltus.records import Call, Ids
from saltus.seeds import wide


@dataclass(frozen=True)
class Guide:
    """Token by token, unless there are `beams`, which grow by a `block` of tokens at a time."""

    values: Callable[[Sequence[Ids]], Tensor]
    """Of each whole sequence."""
    beta: float
    top_k: int
    beams: int | None = None
    block: int = 4

    def tilt(self, generations: Sequence[Generation], logprobs: Tensor) -> Tensor:
        """p(token) exp(beta V(the sequence with it)), renormalised over each row's `top_k`."""
        best, columns = logprobs.topk(min(self.top_k, logprobs.shape[1]))
        possible, listed = best.isfinite(), columns.tolist()
        contexts = []
        for row, rank in possible.nonzero().tolist():
            own, column = generations[row], listed[row][rank]
            contexts.append((*own.tokens, own.allowed[column] if own.allowed else column))
        best[possible] += self.beta * self.values(contexts)
        return torch.full_like(logprobs, -torch.inf).scatter(1, columns, best.log_softmax(-1))

    async def search(
        self, request: Request, sample: Callable[[Request, Call | None], Awaitable[Call]]
    ) -> Call:
        """Each beam is extended as many ways, and the best stay. A choice is a block of its own."""

        async def extended(beam: Call | None, name: object) -> Call:
            most = min(request.max_tokens, self.block + (len(beam.reply) if beam else 0))
            heat = request.temperature or 1.0  # Greedy blocks would all be the same.
            seed = wide(request.seed, name)
            return await sample(replace(request, seed=seed, max_tokens=most, temperature=heat), beam)

        def is_open(beam: Call) -> bool:
            return beam.cut_off and len(beam.reply) < request.max_tokens

        width, beams = self.beams or 1, list[Call]()
        while not beams or any(map(is_open, beams)):
            growing: list[Call | None] = [*filter(is_open, beams)] or [None]
            grown = await gather(
                extended(beam, (beam and beam.reply, way)) for beam in growing for way in range(width)
            )
            pool = list({own.reply: own for own in [*grown, *(b for b in beams if not is_open(b))]}.values())
            order = self.values([request.prompt + own.reply for own in pool]).argsort(
                descending=True, stable=True
            )
            beams = [pool[at] for at in order[:width].tolist()]
        return beams[0]
