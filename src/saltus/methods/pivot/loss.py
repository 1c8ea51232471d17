"""The loss term of the method `pivot`."""

from pydantic import NonNegativeFloat
from torch import Tensor

from saltus.objectives.tokens import Tokens, needs


@needs("signals.hindsight")
def distil(tokens: Tokens, beta: NonNegativeFloat = 5.0) -> Tensor:
    """PIVOT: in failed episodes, the lead of the model with hindsight, times a constant sigmoid of it."""
    known = ~tokens.signals["hindsight"].isnan()
    lead = tokens.signals["hindsight"].nan_to_num() - tokens.logprobs
    return known * (beta * lead).sigmoid().detach() * lead
