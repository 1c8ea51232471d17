"""Losses: a sum of small terms over scored tokens."""

from saltus.objectives.for_branches import entropy_clipped, future_clipped
from saltus.objectives.pairs import odds_ratio, preference, regression, turn_ranking
from saltus.objectives.terms import (
    anchor,
    clipped,
    corridor,
    distil,
    entropy,
    fading_imitation,
    imitation,
    kl,
)
from saltus.objectives.tokens import Tokens, needs

__all__ = ["Tokens", "needs"]

_OVER_TOKENS = (anchor, clipped, corridor, distil, entropy, fading_imitation, imitation, kl)
_OVER_PAIRS = (odds_ratio, preference, regression, turn_ranking)
BUILT_IN = {term.__name__: term for term in (*_OVER_TOKENS, entropy_clipped, future_clipped, *_OVER_PAIRS)}
