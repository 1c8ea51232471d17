"""Sampling from the model that TRL trains, as it is: a turn of every live episode is one padded batch."""

import asyncio
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, cast

import torch
from torch import Tensor

from saltus.aio import gather
from saltus.engine.generation import Generation, Request, draw
from saltus.engine.head import Head
from saltus.engine.rows import RowCache
from saltus.engine.sampler import Sampler
from saltus.engine.template import Template
from saltus.integrations.playing import Player
from saltus.records import Call, Episode, Ids
from saltus.rollout import Attempt


class LocalModel:
    """Unlike an `Engine`, it changes nothing in the model, which stays TRL's."""

    def __init__(self, model: Any, template: Template, context_length: int, version: int) -> None:
        self.template, self.context_length, self.version = template, context_length, version
        self._sampler = _TurnSampler(model, padding=template.end_token)

    async def sample(self, request: Request) -> Call:
        generation = Generation(request, self.template.end_tokens, self.template.decode)
        await self._sampler.complete(generation)
        return generation.call(self.version)

    def play(self, player: Player, attempts: Sequence[Attempt]) -> list[Episode]:
        """All may break without an error here, since they may be a small share of the batch."""
        lanes = asyncio.Semaphore(player.settings.concurrency)

        async def one(attempt: Attempt) -> Episode:
            async with lanes:
                with self._sampler.stream() as stream:
                    return await player.play(attempt, self, stream)

        return self._sampler.run(gather(map(one, attempts)))


@dataclass
class _NoCache:
    """Nothing is kept between turns."""

    running: dict[Generation, None] = field(default_factory=dict)

    def clear(self) -> None:
        pass


class _TurnSampler(Sampler):
    """Waits for every live episode to ask, and then writes their replies to the end."""

    def __init__(self, model: Any, padding: int) -> None:
        super().__init__(cast(RowCache, _NoCache()), lock_step=True)
        self.model, self.padding = model, padding

    def _advance(self, wanted: list[Generation], ended: list[int]) -> list[Generation]:
        if wanted:
            _write(self.model, wanted, self.padding)
        return wanted

    def _advance_within_memory(self, wanted: list[Generation], ended: list[int]) -> list[Generation]:
        return self._advance(wanted, ended)  # There is no budget to lower.


def _write(model: Any, generations: list[Generation], padding: int) -> None:
    read = [len(generation.tokens) for generation in generations]
    gaps = [max(read) - length for length in read]
    padded = [[padding] * gap + each.tokens for gap, each in zip(gaps, generations, strict=True)]
    ids = torch.tensor(padded, device=model.device)
    mask = torch.arange(max(read), device=model.device) >= torch.tensor(gaps, device=model.device)[:, None]
    mask, cache = mask.long(), None
    while True:
        positions = (mask.cumsum(1) - 1).clamp(min=0)[:, -ids.shape[1] :]
        output = model(
            input_ids=ids,
            attention_mask=mask,
            position_ids=positions,
            past_key_values=cache,
            use_cache=True,
            logits_to_keep=1,
        )
        # A reply that was handed tokens by its choices draws again only when the model has read them.
        ready = [
            row for row, each in enumerate(generations) if not each.done and read[row] == len(each.tokens)
        ]
        draw([generations[row] for row in ready], output.logits[ready, -1].float(), cast(Head, _Logits()))
        if all(generation.done for generation in generations):
            return
        following = [
            [padding if each.done else each.tokens[read[row]]] for row, each in enumerate(generations)
        ]
        ids, cache = torch.tensor(following, device=model.device), output.past_key_values
        # A finished row is masked out, so that its position never passes the model's last.
        live = torch.tensor([[not generation.done] for generation in generations], device=model.device)
        mask = torch.cat([mask, live.long()], dim=1)
        read = [length + 1 for length in read]


class _Logits:
    """Stands in for the engine's output head, where the model has applied its own."""

    chunk_rows = 64

    def free(self, logits: Tensor, temperature: Tensor) -> Tensor:
        return (logits / temperature[:, None]).log_softmax(-1)

    def confined(self, logits: Tensor, temperature: Tensor, allowed: Sequence[Ids]) -> Tensor:
        own = [row[list(tokens)] for row, tokens in zip(logits, allowed, strict=True)]
        padded = torch.nn.utils.rnn.pad_sequence(own, batch_first=True, padding_value=-torch.inf)
        return self.free(padded, temperature)
