"""From hidden states to probabilities, computing logits only where they are needed."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from saltus.engine.kernels import linear, product
from saltus.records import Ids

CHUNK_LOGITS = {"cpu": 2**22, "mps": 2**25, "cuda": 2**27}
"""The most logits that exist at one time, in the forward or the backward pass."""
VALUE_SCALE = 4.0
"""The length that a value head gives hidden states. Theirs differs a hundredfold between models, and would
decide how fast it learns."""


class ValueHead(nn.Linear):
    """Gives numbers in place of tokens, which makes an engine a critic."""

    def __init__(self, width: int, outputs: int) -> None:
        super().__init__(width, outputs)
        nn.init.normal_(self.weight, std=0.01)
        nn.init.zeros_(self.bias)

    def forward(self, input: Tensor) -> Tensor:
        return super().forward(VALUE_SCALE * nn.functional.normalize(input.float(), dim=-1))


class Head:
    """The model's output layer, with the scaling and capping that its configuration asks for."""

    def __init__(self, model: Any) -> None:
        layer, config = model.get_output_embeddings(), model.config.get_text_config()
        self.weight: Tensor = layer.weight
        self.bias: Tensor | None = layer.bias
        self.scale: float = (getattr(config, "logit_scale", None) or 1) / (
            getattr(config, "logits_scaling", None) or 1
        )
        self.softcap: float | None = getattr(config, "final_logit_softcapping", None)

    @property
    def chunk_rows(self) -> int:
        return max(1, CHUNK_LOGITS[self.weight.device.type] // len(self.weight))

    def logits(self, hidden: Tensor, tokens: Tensor | None = None) -> Tensor:
        """In float32, for the whole vocabulary or for `tokens` alone."""
        weight, bias = self.weight, self.bias
        if tokens is not None:
            weight, bias = weight[tokens], None if bias is None else bias[tokens]
        logits = linear(hidden.to(weight.dtype), weight, bias).float()
        if self.scale != 1:
            logits = logits * self.scale
        return torch.tanh(logits / self.softcap) * self.softcap if self.softcap else logits

    def free(self, hidden: Tensor, temperature: Tensor) -> Tensor:
        """Log-probabilities over the vocabulary, a row for each hidden state."""
        return (self.logits(hidden) / temperature[:, None]).log_softmax(-1)

    def confined(self, hidden: Tensor, temperature: Tensor, allowed: Sequence[Ids]) -> Tensor:
        """Log-probabilities over each row's allowed tokens, in their order, padded with minus infinity."""
        width = max(map(len, allowed))
        padded = np.array([tokens + (-1,) * (width - len(tokens)) for tokens in allowed])
        tokens, columns = np.unique(padded.clip(0), return_inverse=True)
        logits = self.logits(hidden, torch.as_tensor(tokens, device=hidden.device))
        logits = logits.gather(1, torch.as_tensor(columns, device=hidden.device)) / temperature[:, None]
        padding = torch.as_tensor(padded < 0, device=hidden.device)
        return logits.masked_fill(padding, -torch.inf).log_softmax(-1)

    def score_free(
        self, hidden: Tensor, temperature: Tensor, rows: Tensor, targets: Tensor, with_entropy: bool
    ) -> tuple[Tensor, Tensor]:
        """For each `i`, the log-probability of `targets[i]` in row `rows[i]`, and that row's entropy.

        Logits are made a chunk of rows at a time and dropped. If need be, the backward pass makes them again.
        """
        plain = not (with_entropy or self.softcap or self.bias is not None or self.weight.requires_grad)

        def score_chunk(hidden: Tensor, temperature: Tensor, rows: Tensor, targets: Tensor) -> Tensor:
            def general() -> Tensor:
                return pick(self.free(hidden, temperature), rows, targets, with_entropy)

            if plain and hidden.requires_grad:
                return self._score_frozen(hidden * (self.scale / temperature)[:, None], rows, targets)
            return checkpoint(general, use_reentrant=False)

        size = self.chunk_rows
        order = rows.argsort()
        uses = order.split(torch.bincount(rows // size).tolist())
        scores = [
            score_chunk(states, heat, rows[use] % size, targets[use])
            for states, heat, use in zip(hidden.split(size), temperature.split(size), uses, strict=True)
        ]
        logprobs, entropies = torch.cat(scores, dim=1)[:, order.argsort()]
        return logprobs, entropies

    def _score_frozen(self, hidden: Tensor, rows: Tensor, targets: Tensor) -> Tensor:
        """Two products in place of three, for a plain head that does not train.

        The gradient of a log-probability is the target's row of weights less the expected row, so it can be
        worked out while the logits are at hand.
        """
        with torch.no_grad():
            table = product(hidden.to(self.weight.dtype), self.weight).float()
            logprobs = table.sub_(table.amax(-1, keepdim=True))[rows, targets]
            totals = table.exp_().sum(-1, keepdim=True)
            expected = product(table.to(self.weight.dtype), self.weight.T) / totals
        linearised = (hidden[rows] * (self.weight[targets] - expected[rows])).sum(-1)
        logprobs = logprobs - totals[rows, 0].log() + (linearised - linearised.detach())
        return torch.stack([logprobs, torch.zeros_like(logprobs)])


def pick(logprobs: Tensor, rows: Tensor, columns: Tensor, with_entropy: bool) -> Tensor:
    """Entries of a table of log-probabilities, stacked on their rows' entropies (0 unless asked for)."""
    picked = logprobs[rows, columns]
    if not with_entropy:
        return torch.stack([picked, torch.zeros_like(picked)])
    finite = logprobs.clamp(min=-1e4)  # Padding has probability 0, and 0 times infinity is NaN.
    return torch.stack([picked, -(finite.exp() * finite).sum(-1)[rows]])
