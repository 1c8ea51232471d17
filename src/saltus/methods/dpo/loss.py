"""The loss term of the method `dpo`."""

from typing import Annotated, Literal

import torch
from pydantic import Field, NonNegativeFloat, PositiveFloat
from torch import Tensor
from torch.nn.functional import softplus

from saltus.objectives.pairs import _mean, _pairs
from saltus.objectives.tokens import Tokens, needs

TurnWeights = Literal["equal", "dmpo", "dmpo_flat", "diatool"]


def _per_token(tokens: Tokens, sums: Tensor) -> Tensor:
    return sums / tokens.by_turn(torch.ones_like(tokens.logprobs)).sum(1).clamp(min=1)


def turn_weights(kind: TurnWeights, turns: int, gamma: float) -> list[float]:
    if kind == "equal":
        return [1.0] * turns
    left = [
        (1 - gamma ** (turns - k)) / (1 - gamma**turns) if gamma < 1 else 1 - k / turns for k in range(turns)
    ]
    if kind == "dmpo":
        return [gamma**k * share for k, share in enumerate(left)]
    return left if kind == "dmpo_flat" else [share / sum(left) for share in left]


@needs("batch", "pairs", "reference_logprobs")
def preference(
    tokens: Tokens,
    beta: PositiveFloat = 0.1,
    margin: NonNegativeFloat = 0.0,
    margin_per_gap: NonNegativeFloat = 0.0,
    turns: TurnWeights = "equal",
    gamma: Annotated[float, Field(gt=0, le=1)] = 0.7,
    per_token: bool = False,
    likelihood: NonNegativeFloat = 0.0,
) -> Tensor:
    """DPO: softplus(margin - beta (S_chosen - S_rejected)), with S the turns' weighted log-ratios.

    `likelihood` weighs the chosen episode's mean negative log-likelihood.
    """
    (chosen, rejected, gaps), ratios = (
        _pairs(tokens),
        tokens.by_turn(tokens.logprobs - tokens.reference_logprobs),
    )
    rows = [turn_weights(turns, len(episode.steps), gamma) for episode in tokens.batch]
    scores = (ratios * ratios.new_tensor([row + [0] * (ratios.shape[1] - len(row)) for row in rows])).sum(1)
    scores = _per_token(tokens, scores) if per_token else scores
    leads = scores[chosen] - scores[rejected]
    likely = _per_token(tokens, tokens.by_turn(tokens.logprobs).sum(1))[chosen]
    return _mean(tokens, softplus(margin + margin_per_gap * gaps - beta * leads) - likelihood * likely, leads)
