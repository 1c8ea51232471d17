"""The ORPO loss, which needs no reference model."""

from pydantic import NonNegativeFloat
from torch import Tensor
from torch.nn.functional import softplus

from saltus.objectives import Tokens, needs
from saltus.objectives.pairs import episode_pairs, length_normalised, mean_over_pairs


@needs("batch", "pairs")
def odds_ratio(tokens: Tokens, beta: NonNegativeFloat = 0.1) -> Tensor:
    """The ORPO loss is -log p_chosen + beta softplus(logit p_rejected - logit p_chosen).

    p is the geometric mean of an episode's token probabilities.
    """
    chosen, rejected, _ = episode_pairs(tokens)
    logprobs = length_normalised(tokens, tokens.by_turn(tokens.logprobs).sum(1))
    capped = logprobs.clamp(max=-1e-6)  # The odds are infinite at p = 1.
    log_odds = capped - (-capped.expm1()).log()
    margins = log_odds[chosen] - log_odds[rejected]
    return mean_over_pairs(tokens, beta * softplus(-margins) - logprobs[chosen], margins)
