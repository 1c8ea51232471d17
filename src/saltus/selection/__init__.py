"""A selection turns the episodes of a source into those that are trained on, by filtering or pairing them.

It is a function `f(episodes, means, **settings)` that returns episodes. It is never given a broken episode.
"""

from saltus.selection.common import gives, paired

__all__ = ["gives", "paired"]
