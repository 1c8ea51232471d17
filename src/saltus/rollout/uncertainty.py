"""What the hooks that read the sampler's uncertainty share."""

from collections.abc import Sequence

from saltus.engine.uncertainty import MEASURES, TOP_SURPRISE
from saltus.records import Call


def measured(calls: Sequence[Call]) -> dict[str, list[float]]:
    """Each measure, for the tokens at which the model had a choice. A teacher's reply has none."""
    # Not by origin, which a fork changes: it must come to its parent's decisions.
    open_tokens = [
        (c, at) for c in calls for at, value in enumerate(c.signals.get(TOP_SURPRISE, ())) if value
    ]
    return {name: [call.signals[name][at] for call, at in open_tokens] for name in MEASURES}
