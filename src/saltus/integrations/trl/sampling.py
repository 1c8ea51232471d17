"""Sampling from the model that TRL trains. One turn of every live episode is one padded batch."""

import asyncio
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, cast

import torch
from torch import Tensor

from saltus.aio import gather
from saltus.engine.chat.template import Template
from saltus.engine.generation import Generation, Request, sample_next_tokens
from saltus.engine.head import Head
from saltus.engine.rows import RowCache
from saltus.engine.sampler import Sampler
from saltus.integrations.playing import Player
from saltus.records import Call, Episode, Ids
from saltus.rollout import Attempt


class LocalModel:
    """Samples from TRL's model. Unlike an `Engine`, it changes nothing in that model."""

    def __init__(self, model: Any, template: Template, context_length: int, version: int) -> None:
        self.template, self.context_length, self.version = template, context_length, version
        self._sampler = _TurnSampler(model, padding=template.end_token)

    async def sample(self, request: Request) -> Call:
        generation = Generation(request, self.template.end_tokens, self.template.decode)
        await self._sampler.complete(generation)
        return generation.call(self.version)

    def play(self, player: Player, attempts: Sequence[Attempt]) -> list[Episode]:
        """Run the episodes. It is no error if all fail, since they may be a small part of the batch."""
        slots = asyncio.Semaphore(player.settings.concurrency)

        async def one(attempt: Attempt) -> Episode:
            async with slots:
                with self._sampler.stream() as stream:
                    return await player.play(attempt, self, stream)

        return self._sampler.run(gather(map(one, attempts)))


@dataclass
class _NoCache:
    """A stand-in for the sampler's KV cache, since nothing is kept between turns."""

    running: dict[Generation, None] = field(default_factory=dict)

    def clear(self) -> None:
        pass


class _TurnSampler(Sampler):
    """Waits for a request from every live episode, and then decodes their replies to the end."""

    def __init__(self, model: Any, padding: int) -> None:
        super().__init__(cast(RowCache, _NoCache()), lock_step=True)
        self.model, self.padding = model, padding

    def _advance(self, generations: list[Generation], ended: list[int]) -> list[Generation]:
        if generations:
            _decode(self.model, generations, self.padding)
        return generations

    def _advance_within_memory(self, generations: list[Generation], ended: list[int]) -> list[Generation]:
        return self._advance(generations, ended)  # There is no budget to lower.


def _decode(model: Any, generations: list[Generation], padding: int) -> None:
    """Decode a left-padded batch with the model's own KV cache, until every reply has ended."""
    lengths = [len(generation.tokens) for generation in generations]
    pad_lengths = [max(lengths) - length for length in lengths]
    padded = [
        [padding] * count + generation.tokens
        for count, generation in zip(pad_lengths, generations, strict=True)
    ]
    ids = torch.tensor(padded, device=model.device)
    mask = (
        torch.arange(max(lengths), device=model.device)
        >= torch.tensor(pad_lengths, device=model.device)[:, None]
    )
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
        # A reply whose choices forced some tokens samples again only when the model has read them.
        ready = [
            row
            for row, generation in enumerate(generations)
            if not generation.done and lengths[row] == len(generation.tokens)
        ]
        sample_next_tokens(
            [generations[row] for row in ready], output.logits[ready, -1].float(), cast(Head, _IdentityHead())
        )
        if all(generation.done for generation in generations):
            return
        next_tokens = [
            [padding if generation.done else generation.tokens[lengths[row]]]
            for row, generation in enumerate(generations)
        ]
        ids, cache = torch.tensor(next_tokens, device=model.device), output.past_key_values
        # A finished row is masked out, so that its position never passes the model's last.
        live = torch.tensor([[not generation.done] for generation in generations], device=model.device)
        mask = torch.cat([mask, live.long()], dim=1)
        lengths = [length + 1 for length in lengths]


class _IdentityHead:
    """A stand-in for the engine's output head, since the model has already computed logits."""

    chunk_rows = 64

    def logprobs(self, logits: Tensor, temperature: Tensor) -> Tensor:
        return (logits / temperature[:, None]).log_softmax(-1)

    def constrained_logprobs(self, logits: Tensor, temperature: Tensor, allowed: Sequence[Ids]) -> Tensor:
        allowed_logits = [row[list(tokens)] for row, tokens in zip(logits, allowed, strict=True)]
        padded = torch.nn.utils.rnn.pad_sequence(allowed_logits, batch_first=True, padding_value=-torch.inf)
        return self.logprobs(padded, temperature)
