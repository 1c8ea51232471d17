"""The loss term of the method `epo`."""

import math

import torch
from pydantic import NonNegativeFloat
from torch import Tensor

from saltus.objectives.tokens import Tokens, needs


@needs("entropies", "signals.usual_entropy")
def corridor(tokens: Tokens, low: NonNegativeFloat = 0.8, high: NonNegativeFloat = 1.2) -> Tensor:
    """EPO: how far the entropy is outside `low` to `high` times its past mean at that turn."""
    usual, found = tokens.signals["usual_entropy"], tokens.entropies
    outside = (found - high * usual).relu() + (low * usual - found).relu()
    tokens.metrics["outside"] = outside = torch.where(usual.isnan(), 0, outside)  # A turn without a past.
    late = 2 * tokens.progress - 1
    fading = 1 - 0.2 * (1 - math.exp(-4 * tokens.progress)) if late <= 0 else 0.8 * math.exp(-3 * late)
    return fading * outside
