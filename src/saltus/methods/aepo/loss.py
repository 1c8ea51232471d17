"""The loss term of the method `aepo`."""

from dataclasses import replace

import torch
from pydantic import NonNegativeFloat
from torch import Tensor

from saltus.objectives.for_branches import DualClip
from saltus.objectives.terms import clipped
from saltus.objectives.tokens import Tokens, needs


@needs("batch", "entropies")
def entropy_clipped(
    tokens: Tokens, clip: NonNegativeFloat = 0.2, dual_clip: DualClip = 3.0, alpha: NonNegativeFloat = 0.2
) -> Tensor:
    """AEPO: A times 1 + alpha * Z(entropy). Past the upper clip, a good token keeps a constant gradient."""
    entropies = tokens.entropies.detach()
    spread = entropies.std().item() if len(entropies) > 1 else 0.0
    scaled = tokens.advantages * (1 + alpha * (entropies - entropies.mean()) / (spread or 1)).clamp(min=0)
    losses = clipped(replace(tokens, advantages=scaled), clip, dual_clip=dual_clip)
    above = (scaled > 0) & tokens.metrics["clipped"]
    return torch.where(above, losses.detach() * (tokens.logprobs - tokens.logprobs.detach()).exp(), losses)
