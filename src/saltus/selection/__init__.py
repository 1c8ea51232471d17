"""From the episodes that a source gave to those that are trained on: filters, pairs and replays.

A selection is a function `f(episodes, means, **settings)` that returns episodes. None that it gets is broken.
"""

from saltus.selection.building import gives, paired

__all__ = ["gives", "paired"]
