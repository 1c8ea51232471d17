"""What a model says of each step, for the estimators that need it."""

from saltus.signals.annotations import influence, verdict
from saltus.signals.for_objectives import hindsight, lead, rescored, usual_entropy, value
from saltus.signals.judges import Judge, Question
from saltus.signals.repetition import repeats
from saltus.signals.resampling import counterfactual
from saltus.signals.rescoring import feedback, gain, offsets
from saltus.signals.stage import Means

__all__ = ["Judge", "Means", "Question"]

_FOR_CREDIT = (counterfactual, feedback, gain, influence, lead, offsets, repeats, value, verdict)
BUILT_IN = {part.__name__: part for part in (*_FOR_CREDIT, hindsight, rescored, usual_entropy)}
