"""Sources that choose which tasks are played, how, and for how long."""

from saltus.parts import Part

BUILT_IN: dict[str, Part] = {}
