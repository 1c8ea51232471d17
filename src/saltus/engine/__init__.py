"""Tokens in, samples and scores out, with each distinct token computed once."""

from saltus.engine.core import Engine
from saltus.engine.scoring import Scores

__all__ = ["Engine", "Scores"]
