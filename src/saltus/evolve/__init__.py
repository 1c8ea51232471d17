"""Improving text with the weights frozen: instructions, teams of agents and experience."""

from saltus.evolve.lab import Lab
from saltus.evolve.method import Method, Proposal

__all__ = ["Lab", "Method", "Proposal"]
