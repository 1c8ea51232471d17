"""The DPO loss over pairs of multi-turn episodes."""

from typing import Annotated

from pydantic import Field, NonNegativeFloat, PositiveFloat
from torch import Tensor
from torch.nn.functional import softplus

from saltus import registry
from saltus.declarations import declare
from saltus.errors import unknown
from saltus.objectives import Tokens, needs
from saltus.objectives.pairs import episode_pairs, length_normalised, mean_over_pairs
from saltus.recipe.schema import Recipe


def _check(recipe: Recipe) -> None:
    """Only registered weightings are taken, so that `turns` cannot make a stored run import code."""
    for term in recipe.objective.terms:
        if term.part is preference and term.settings["turns"] not in registry.provided("turns"):
            raise unknown(f"{term.place}.turns", term.settings["turns"], registry.provided("turns"))


@declare(check=_check)
@needs("batch", "pairs", "reference_logprobs")
def preference(
    tokens: Tokens,
    beta: PositiveFloat = 0.1,
    margin: NonNegativeFloat = 0.0,
    margin_per_gap: NonNegativeFloat = 0.0,
    turns: str = "equal",
    gamma: Annotated[float, Field(gt=0, le=1)] = 0.7,
    per_token: bool = False,
    likelihood: NonNegativeFloat = 0.0,
) -> Tensor:
    """The DPO loss is softplus(margin + margin_per_gap gap - beta (S_chosen - S_rejected)).

    S is the weighted sum of the turns' log ratios to the reference. `turns` names the weighting, which a
    method provides, and `gamma` is its discount. `per_token` divides S by the episode's tokens. `likelihood`
    adds that much of the chosen episode's mean negative log-likelihood.
    """
    chosen, rejected, gaps = episode_pairs(tokens)
    log_ratios = tokens.by_turn(tokens.logprobs - tokens.reference_logprobs)
    turn_weights = registry.load("turns", turns)
    rows = [turn_weights(len(episode.steps), gamma) for episode in tokens.batch]
    weights = log_ratios.new_tensor([row + [0] * (log_ratios.shape[1] - len(row)) for row in rows])
    scores = (log_ratios * weights).sum(1)
    if per_token:
        scores = length_normalised(tokens, scores)
    margins = scores[chosen] - scores[rejected]
    chosen_logprobs = length_normalised(tokens, tokens.by_turn(tokens.logprobs).sum(1))[chosen]
    losses = softplus(margin + margin_per_gap * gaps - beta * margins) - likelihood * chosen_logprobs
    return mean_over_pairs(tokens, losses, margins)
