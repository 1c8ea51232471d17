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

BUILT_IN = {
    **{
        name: f"saltus.envs.{name}:{name.title()}"
        for name in (
            *("apps", "code", "desk", "documents", "house", "lake", "log", "math", "quiz"),
            *("repair", "rules", "search", "shop", "sokoban", "sums", "support"),
        )
    },
    **{
        name.lower(): f"saltus.envs.adapters.{name.lower()}:{name}"
        for name in (
            *("ALFWorld", "AppWorld", "BFCL", "GEM", "Gymnasium", "OpenEnv", "ScienceWorld"),
            *("TextArena", "TextWorld", "WebShop"),
        )
    },
    "textworld_express": "saltus.envs.adapters.textworld_express:TextWorldExpress",
    "tau_bench": "saltus.envs.adapters.tau_bench:TauBench",
}


def __getattr__(name: str) -> Any:
    """These need pydantic and httpx, which an environment's own Python may lack."""
    if place := {"Rewards": "rewards", "Rubric": "rewards", "Toolbox": "tools.toolbox"}.get(name):
        return getattr(importlib.import_module(f"{__name__}.{place}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
