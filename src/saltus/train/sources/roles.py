"""Sources for agents with several roles."""

from saltus.parts import Part

BUILT_IN: dict[str, Part] = {}
