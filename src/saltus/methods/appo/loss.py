"""APPO's loss: advantages scaled by how much likelier the rest of the episode has become."""

import math
from dataclasses import replace

import numpy as np
import torch
from pydantic import NonNegativeFloat, PositiveFloat
from torch import Tensor

from saltus.credit.steps import discount
from saltus.objectives.terms import DualClip, clipped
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
    """APPO: the clipped loss, with the advantage times 1 + boost * F.

    F, from 1 to 1.2, is the product of the importance ratios from this token on, decayed with a `half_life`
    in tokens. An episode with two dual-clipped tokens is masked.
    """
    log_ratios = (tokens.logprobs - tokens.old_logprobs).detach()
    order = tokens.calls.argsort(stable=True)
    lengths = tokens.episodes[order].unique_consecutive(return_counts=True)[1].cpu().numpy()
    terms = (
        log_ratios.masked_fill(log_ratios > math.log(dual_clip), 0)[order].cpu().numpy().astype(np.float64)
    )
    future = torch.empty_like(log_ratios)
    future[order] = torch.from_numpy(discount(terms, lengths, 2 ** (-1 / half_life))).to(log_ratios).exp()
    runaway = (tokens.advantages < 0) & (log_ratios > math.log(6))
    factor = torch.where(runaway, future.clamp(0.8, 1), future.clamp(1, 1.2))
    losses = clipped(
        replace(tokens, advantages=tokens.advantages * (1 + boost * factor)), clip, clip_high, dual_clip
    )
    dual_clips = torch.bincount(tokens.episodes, tokens.metrics["dual_clipped"].float())
    return losses * (dual_clips[tokens.episodes] <= 1)
