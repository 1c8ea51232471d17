"""The environment contract, and the built-in environments."""

import importlib
from typing import TYPE_CHECKING, Any

from saltus.envs.contract import (
    Environment,
    Observation,
    Outcome,
    Situation,
    Split,
    Transition,
    Transitions,
    split_of,
)

if TYPE_CHECKING:
    from saltus.envs.rewards import Rewards, Rubric
    from saltus.envs.tools.toolbox import Toolbox

__all__ = [
    "Environment",
    "Observation",
    "Outcome",
    "Rewards",
    "Rubric",
    "Situation",
    "Split",
    "Toolbox",
    "Transition",
    "Transitions",
    "split_of",
]


def __getattr__(name: str) -> Any:
    """Import these lazily: they need pydantic and httpx, which an environment's own Python may lack."""
    if module := {"Rewards": "rewards", "Rubric": "rewards", "Toolbox": "tools.toolbox"}.get(name):
        return getattr(importlib.import_module(f"{__name__}.{module}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
