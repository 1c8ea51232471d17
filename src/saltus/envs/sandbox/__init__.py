"""Where code written by a model runs: never in this process, and with no network or host files."""

from typing import Literal

from saltus.envs.sandbox.bubblewrap import Bubblewrap
from saltus.envs.sandbox.monty import Monty
from saltus.envs.sandbox.session import Limits, Result, Session

__all__ = ["SANDBOXES", "Limits", "Result", "Sandbox", "Session", "Unsupported"]

Sandbox = Literal["monty", "bubblewrap"]
Unsupported = Literal["unscored", "fail"]
"""What an environment makes of a reply that needs something the sandbox lacks."""

SANDBOXES: dict[Sandbox, type[Session]] = {"monty": Monty, "bubblewrap": Bubblewrap}
