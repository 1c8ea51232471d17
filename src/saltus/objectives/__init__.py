"""Losses: a sum of small terms over scored tokens."""

from saltus.objectives.tokens import Tokens, needs

__all__ = ["Tokens", "needs"]
