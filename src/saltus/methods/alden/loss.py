"""ALDEN's anchoring, which is a KL penalty on the tokens of observations."""

from typing import Literal

from torch import Tensor

from saltus.objectives import Tokens, needs
from saltus.objectives.observed import OBSERVED
from saltus.objectives.terms import kl


@needs("reference_logprobs", also=lambda on="auto", **others: [OBSERVED + on])
def anchor(
    tokens: Tokens, on: Literal["images", "text", "auto"] = "auto", estimator: Literal["k2", "k3"] = "k3"
) -> Tensor:
    """The loss is the mean of `kl` over the tokens of observations, each counted once.

    `on` is "images", by the probability of the placeholder token; "text", which is all that prompts add after
    the first step; or "auto", which is an episode's images if it has any, and else its text.
    """
    return kl(tokens, estimator)
