"""The loss term of the method `pact`."""

import torch
from torch import Tensor

from saltus.objectives.tokens import Tokens, needs


@needs("signals.reasoning")
def fading_imitation(tokens: Tokens) -> Tensor:
    """PACT: negative log-likelihood of demonstrations, with a weight on actions that falls from 1 to 0."""
    weights = torch.where(tokens.signals["reasoning"] == 1, 1, 1 - tokens.progress)
    return -weights * tokens.demonstrated * tokens.logprobs
