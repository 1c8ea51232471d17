"""Tokens in, samples and scores out, with each distinct token computed once."""

from saltus.engine.engine import Engine
from saltus.engine.scoring import Scores

__all__ = ["Engine", "Scores"]
