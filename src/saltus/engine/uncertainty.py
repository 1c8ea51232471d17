"""How unsure the sampler was of each token. It has the whole distribution at hand, so this costs no pass."""

from collections.abc import Callable, Mapping, Sequence

import torch
from torch import Tensor

# Keys of `Call.signals`, in nats. Each is 0 for a token that was the only one allowed.
ENTROPY = "entropy"
TOP_ENTROPY = "top_entropy"
"""-sum(p ln p) over the 10 likeliest tokens, which are not renormalised."""
TOP_SURPRISE = "top_surprise"
"""The mean of -ln p over the 20 likeliest that are allowed. It is high when one token takes nearly all."""
MEASURES = (ENTROPY, TOP_ENTROPY, TOP_SURPRISE)

Enough = Callable[[Mapping[str, Sequence[float]]], bool]
"""Given the measures of a free reply so far, says whether to end it there."""


def measures(logprobs: Tensor) -> Tensor:
    """For each row, a value for each of `MEASURES`."""
    top = logprobs.topk(min(20, logprobs.shape[-1])).values
    possible = top.isfinite()
    found = [
        torch.special.entr(logprobs.exp()).sum(-1),
        torch.special.entr(top[:, :10].exp()).sum(-1),
        -top.masked_fill(~possible, 0).sum(-1) / possible.sum(-1),
    ]
    return torch.stack(found, -1)
