"""The advantage estimator of the method `jade`."""

import numpy as np

from saltus.credit import steps
from saltus.credit.by_roles import _by_call, _faults
from saltus.credit.contract import Credit, Weight, method
from saltus.credit.pooling import normalise
from saltus.records import Episode


@method(source="description", reference="JADE: Joint Agentic Dynamic Execution")
def jade(group: list[Episode], call_cost: Weight = 0.02, format_cost: Weight = 0.5) -> list[Credit]:
    """One advantage for the whole team, from the outcome and what it cost; bad form costs only its author.

    A = Z(R - call_cost * calls * succeeded) - format_cost * malformed
    """
    calls = np.array([sum(len(step.calls) for step in episode.steps) for episode in group])
    shared = normalise(steps.totals(group)[0] - call_cost * calls * steps.won(group))
    return [
        _by_call(episode, [[own - format_cost * fault for fault in _faults(s)] for s in episode.steps], own)
        for episode, own in zip(group, shared, strict=True)
    ]
