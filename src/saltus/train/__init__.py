"""Recipes, and the one loop that runs them."""

from saltus.train.critic import Critic, CriticContext
from saltus.train.evaluation import evaluate
from saltus.train.evolution import Evolution, evolve
from saltus.train.loop import train
from saltus.train.sources.base import Source
from saltus.train.summary import Summary

__all__ = ["Critic", "CriticContext", "Evolution", "Source", "Summary", "evaluate", "evolve", "train"]
