"""Credit for steps that consist of several model calls, as those of an agent with roles do."""

from collections.abc import Sequence

import numpy as np

from saltus.credit.contract import Credit
from saltus.records import Episode, Step


def credit_by_call(episode: Episode, values: Sequence[Sequence[float]], otherwise: float) -> Credit:
    """Build a `Credit` from an advantage for each call of each step.

    A step's own advantage is that of its last call, which wrote the action, or `otherwise` if it has no call.
    """
    tokens = [
        np.repeat(np.array(per_call, np.float64), np.array([len(c.scored) for c in step.calls], np.intp))
        for step, per_call in zip(episode.steps, values, strict=True)
    ]
    advantages = [per_call[-1] if per_call else otherwise for per_call in values]
    return Credit(np.array(advantages), token_advantages=tokens)


def malformed_calls(step: Step) -> list[bool]:
    """Say of each call whether it was truncated or wrote an invalid action."""
    last = len(step.calls) - 1
    return [call.cut_off or (i == last and not step.valid) for i, call in enumerate(step.calls)]
