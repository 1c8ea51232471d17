"""A signal is a named number that a model gives each step or token, for an estimator or a loss to read."""

from saltus.signals.judges import Judge, Question
from saltus.signals.means import Means

__all__ = ["Judge", "Means", "Question"]
