"""PIVOT's gated self-distillation."""

from pydantic import NonNegativeFloat
from torch import Tensor

from saltus.objectives import Tokens, needs


@needs("signals.hindsight")
def distil(tokens: Tokens, beta: NonNegativeFloat = 5.0) -> Tensor:
    """A failure's loss is g d, with d = log p_hindsight - log p and a constant gate g = sigmoid(beta d)."""
    teacher_logprobs = tokens.signals["hindsight"]
    log_ratio = teacher_logprobs.nan_to_num() - tokens.logprobs
    return ~teacher_logprobs.isnan() * (beta * log_ratio).sigmoid().detach() * log_ratio
