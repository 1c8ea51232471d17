"""Prompt optimisation: improving an agent's text while its weights stay frozen."""

from saltus.evolve.lab import Lab
from saltus.evolve.method import Method, Proposal

__all__ = ["Lab", "Method", "Proposal"]
