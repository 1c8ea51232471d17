"""Agents that watch a turn, and accept it, ask again, rewrite the context or stop."""

from saltus.parts import Part

BUILT_IN: dict[str, Part] = {}
