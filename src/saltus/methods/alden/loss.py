"""The loss term of the method `alden`."""

from typing import Literal

from torch import Tensor

from saltus.objectives.observed import OBSERVED
from saltus.objectives.terms import kl
from saltus.objectives.tokens import Tokens, needs

Observed = Literal["images", "text", "auto"]


@needs("reference_logprobs", also=lambda on="auto", **others: [OBSERVED + on])
def anchor(tokens: Tokens, on: Observed = "auto", estimator: Literal["k2", "k3"] = "k3") -> Tensor:
    """ALDEN: `kl` on what the model is shown. With `auto`, that is an episode's images, or else its text."""
    return kl(tokens, estimator)
