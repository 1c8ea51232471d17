"""Sandboxes for code that a model wrote. It never runs in this process, and has no network or host files."""

from typing import Literal

from saltus.envs.sandbox.bubblewrap import Bubblewrap
from saltus.envs.sandbox.monty import Monty
from saltus.envs.sandbox.session import Limits, Result, Session

__all__ = ["SANDBOXES", "Limits", "Result", "Sandbox", "Session", "Unsupported"]

Sandbox = Literal["monty", "bubblewrap"]
Unsupported = Literal["unscored", "fail"]
"""Whether a reply that needs a feature which the sandbox lacks is left unscored, or fails."""

SANDBOXES: dict[Sandbox, type[Session]] = {"monty": Monty, "bubblewrap": Bubblewrap}
