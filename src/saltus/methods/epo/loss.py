"""EPO's entropy smoothing, in a form that has a gradient."""

import math

import torch
from pydantic import NonNegativeFloat
from torch import Tensor

from saltus.objectives import Tokens, needs


@needs("entropies", "signals.usual_entropy")
def corridor(tokens: Tokens, low: NonNegativeFloat = 0.8, high: NonNegativeFloat = 1.2) -> Tensor:
    """The loss is how far a token's entropy is outside `low` to `high` times its turn's running mean.

    Its weight decays over the stage, slowly in the first half and fast in the second.
    """
    running_mean, entropies = tokens.signals["usual_entropy"], tokens.entropies
    outside = (entropies - high * running_mean).relu() + (low * running_mean - entropies).relu()
    tokens.metrics["outside"] = outside = torch.where(running_mean.isnan(), 0, outside)
    if tokens.progress <= 0.5:
        return (1 - 0.2 * (1 - math.exp(-4 * tokens.progress))) * outside
    return 0.8 * math.exp(-3 * (2 * tokens.progress - 1)) * outside
