"""The engine samples and scores tokens on a prefix tree, so that a shared prefix is computed once."""

from saltus.engine.engine import Engine
from saltus.engine.scoring import Scores

__all__ = ["Engine", "Scores"]
