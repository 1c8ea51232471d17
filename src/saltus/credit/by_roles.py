"""Credit for agents with several roles."""

from collections.abc import Sequence

import numpy as np

from saltus.credit.contract import Credit
from saltus.records import Episode, Step


def _by_call(episode: Episode, values: Sequence[Sequence[float]], otherwise: float) -> Credit:
    """From an advantage for each call of each step. A step shows that of its last call, which acted."""
    tokens = [
        np.repeat(np.array(own, np.float64), np.array([len(call.scored) for call in step.calls], np.intp))
        for step, own in zip(episode.steps, values, strict=True)
    ]
    return Credit(np.array([own[-1] if own else otherwise for own in values]), token_advantages=tokens)


def _faults(step: Step) -> list[bool]:
    """For each call, whether it was cut off, or wrote an action that was not valid."""
    last = len(step.calls) - 1
    return [call.cut_off or (at == last and not step.valid) for at, call in enumerate(step.calls)]
