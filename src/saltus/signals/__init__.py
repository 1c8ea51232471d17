"""What a model says of each step, for the estimators that need it."""

from saltus.signals.judges import Judge, Question
from saltus.signals.stage import Means

__all__ = ["Judge", "Means", "Question"]
