"""Agents made of several roles."""

from saltus.parts import Part

BUILT_IN: dict[str, Part] = {}
