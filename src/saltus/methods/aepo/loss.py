"""AEPO's loss: entropy-weighted advantages, and a gradient that survives the upper clip."""

from dataclasses import replace

import torch
from pydantic import NonNegativeFloat
from torch import Tensor

from saltus.objectives.terms import DualClip, clipped
from saltus.objectives.tokens import Tokens, needs


@needs("batch", "entropies")
def entropy_clipped(
    tokens: Tokens, clip: NonNegativeFloat = 0.2, dual_clip: DualClip = 3.0, alpha: NonNegativeFloat = 0.2
) -> Tensor:
    """AEPO: the clipped loss, with the advantage A times max(0, 1 + alpha * Z(entropy)) over the minibatch.

    Past the upper clip, a token with A > 0 keeps a constant gradient.
    """
    entropies = tokens.entropies.detach()
    std = entropies.std().item() if len(entropies) > 1 else 0.0
    scaled = tokens.advantages * (1 + alpha * (entropies - entropies.mean()) / (std or 1)).clamp(min=0)
    losses = clipped(replace(tokens, advantages=scaled), clip, dual_clip=dual_clip)
    past_clip = (scaled > 0) & tokens.metrics["clipped"]
    return torch.where(
        past_clip, losses.detach() * (tokens.logprobs - tokens.logprobs.detach()).exp(), losses
    )
