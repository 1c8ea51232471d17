"""From the episodes that a source gave to those that are trained on: filters, pairs and replays.

A selection is a function `f(episodes, means, **settings)` that returns episodes. None that it gets is broken.
"""

from saltus.parts import Part
from saltus.selection.building import gives, paired
from saltus.selection.filters import mixed, successes, varied
from saltus.selection.forking import resampled, segments
from saltus.selection.privileged import against_expert, traced
from saltus.selection.ranking import best_and_worst, contrast, voted
from saltus.selection.remembering import past_successes
from saltus.selection.rewriting import flows, reversed_constraints
from saltus.selection.sampling import by_critic, replayed

__all__ = ["gives", "paired"]

_PAIRS = (
    best_and_worst,
    against_expert,
    contrast,
    voted,
    segments,
    resampled,
    flows,
    reversed_constraints,
    by_critic,
)
BUILT_IN: dict[str, Part] = {
    part.__name__: part for part in (successes, mixed, varied, traced, replayed, past_successes, *_PAIRS)
}
