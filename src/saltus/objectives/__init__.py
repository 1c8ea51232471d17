"""The policy's loss, which is a weighted sum of terms over the tokens that the loss mask keeps."""

from saltus.objectives.tokens import Tokens, needs

__all__ = ["Tokens", "needs"]
