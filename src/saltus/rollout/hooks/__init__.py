"""Agents that watch a turn, and accept it, ask again, rewrite the context or stop."""

from saltus.parts import Part
from saltus.rollout.hooks.exploring import t2po
from saltus.rollout.hooks.resetting import ergo
from saltus.rollout.hooks.turns import Hook, Turn, hooked

__all__ = ["BUILT_IN", "Hook", "Turn", "hooked"]

BUILT_IN: dict[str, Part] = {"t2po": t2po, "ergo": ergo}
