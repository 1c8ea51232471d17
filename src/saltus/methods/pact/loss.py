"""PACT's supervised term, on the expert's episodes."""

import torch
from torch import Tensor

from saltus.objectives import Tokens, needs


@needs("signals.reasoning")
def fading_imitation(tokens: Tokens) -> Tensor:
    """The loss is the negative log-likelihood of demonstrations. The weight of actions falls from 1 to 0."""
    weights = torch.where(tokens.signals["reasoning"] == 1, 1, 1 - tokens.progress)
    return -weights * tokens.demonstrated * tokens.logprobs
