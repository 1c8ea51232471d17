"""Per-token entropy and related measures. The sampler has the distribution at hand, so they cost no pass."""

from collections.abc import Callable, Mapping, Sequence

import torch
from torch import Tensor

# Keys of `Call.signals`, in nats. Each is 0 for a token that was the only one allowed.
ENTROPY = "entropy"
TOP_ENTROPY = "top_entropy"
"""The key of -sum(p ln p) over the 10 likeliest tokens, which are not renormalised."""
TOP_SURPRISE = "top_surprise"
"""The key of the mean of -ln p over the 20 likeliest allowed tokens. It is high when one token dominates."""
MEASURES = (ENTROPY, TOP_ENTROPY, TOP_SURPRISE)

Enough = Callable[[Mapping[str, Sequence[float]]], bool]
"""A stopping rule: given the measures of an unconstrained reply so far, it says whether to end it there."""


def measures(logprobs: Tensor) -> Tensor:
    """Compute each of `MEASURES` for each row of log-probabilities."""
    top = logprobs.topk(min(20, logprobs.shape[-1])).values
    possible = top.isfinite()
    columns = [
        torch.special.entr(logprobs.exp()).sum(-1),
        torch.special.entr(top[:, :10].exp()).sum(-1),
        -top.masked_fill(~possible, 0).sum(-1) / possible.sum(-1),
    ]
    return torch.stack(columns, -1)
