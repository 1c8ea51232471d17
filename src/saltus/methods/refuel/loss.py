"""The loss term of the method `refuel`."""

from typing import Any, Literal

from pydantic import PositiveFloat
from torch import Tensor

from saltus.objectives.pairs import _mean, _pairs
from saltus.objectives.tokens import Tokens, needs

Anchor = Literal["reference", "sampler"]


def _anchor_needs(anchor: Anchor = "reference", **others: Any) -> list[str]:
    return ["reference_logprobs"] if anchor == "reference" else []


@needs("batch", "pairs", also=_anchor_needs)
def regression(
    tokens: Tokens, beta: PositiveFloat = 1.0, scale: PositiveFloat = 1.0, anchor: Anchor = "reference"
) -> Tensor:
    """(beta (D_chosen - D_rejected) - scale gap)^2, with D the log-ratio to the anchor."""
    chosen, rejected, gaps = _pairs(tokens)
    before = tokens.reference_logprobs if anchor == "reference" else tokens.old_logprobs
    ratios = tokens.by_turn(tokens.logprobs - before).sum(1)
    leads = ratios[chosen] - ratios[rejected]
    return _mean(tokens, (beta * leads - scale * gaps) ** 2, leads)
