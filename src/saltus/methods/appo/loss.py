"""The loss term of the method `appo`."""

import math
from dataclasses import replace

import numpy as np
import torch
from pydantic import NonNegativeFloat, PositiveFloat
from torch import Tensor

from saltus.credit.steps import discount
from saltus.objectives.for_branches import DualClip
from saltus.objectives.terms import clipped
from saltus.objectives.tokens import Tokens, needs


@needs("batch", "advantage")
def future_clipped(
    tokens: Tokens,
    clip: NonNegativeFloat = 0.2,
    clip_high: NonNegativeFloat = 0.28,
    dual_clip: DualClip = 3.0,
    half_life: PositiveFloat = 64.0,
    boost: NonNegativeFloat = 1.0,
) -> Tensor:
    """APPO: A times 1 + boost * F, where F grows as the episode's later tokens have become likelier."""
    change, order = (tokens.logprobs - tokens.old_logprobs).detach(), tokens.calls.argsort(stable=True)
    lengths = tokens.episodes[order].unique_consecutive(return_counts=True)[1].cpu().numpy()
    counted = change.masked_fill(change > math.log(dual_clip), 0)[order].cpu().numpy().astype(np.float64)
    future = torch.empty_like(change)
    future[order] = torch.from_numpy(discount(counted, lengths, 2 ** (-1 / half_life))).to(change).exp()
    runaway = (tokens.advantages < 0) & (change > math.log(6))
    factor = torch.where(runaway, future.clamp(0.8, 1), future.clamp(1, 1.2))
    losses = clipped(
        replace(tokens, advantages=tokens.advantages * (1 + boost * factor)), clip, clip_high, dual_clip
    )
    capped = torch.bincount(tokens.episodes, tokens.metrics["dual_clipped"].float())
    return losses * (capped[tokens.episodes] <= 1)
