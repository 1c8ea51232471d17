"""The loss term of the method `roserag`."""

from pydantic import NonNegativeFloat
from torch import Tensor
from torch.nn.functional import softplus

from saltus.methods.dpo.loss import _per_token
from saltus.objectives.pairs import _mean, _pairs
from saltus.objectives.tokens import Tokens, needs


@needs("batch", "pairs")
def odds_ratio(tokens: Tokens, beta: NonNegativeFloat = 0.1) -> Tensor:
    """ORPO: -ln p + beta softplus(logit q - logit p), for the sides' geometric mean probabilities."""
    chosen, rejected, _ = _pairs(tokens)
    means = _per_token(tokens, tokens.by_turn(tokens.logprobs).sum(1))
    held = means.clamp(max=-1e-6)
    odds = held - (-held.expm1()).log()
    leads = odds[chosen] - odds[rejected]
    return _mean(tokens, beta * softplus(-leads) - means[chosen], leads)
