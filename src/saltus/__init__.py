"""Saltus trains language agents over many turns and gives each step the credit it earned."""

import importlib
from types import ModuleType

from saltus.declarations import declare
from saltus.errors import SaltusError
from saltus.records import Call, Episode, Image, Parent, Step, Task

__version__ = "0.1.0"
__all__ = ["Call", "Episode", "Image", "Parent", "SaltusError", "Step", "Task", "declare"]

_SUBPACKAGES = (
    "adapt",
    "audit",
    "cli",
    "credit",
    "engine",
    "envs",
    "evolve",
    "integrations",
    "logs",
    "objectives",
    "report",
    "rollout",
    "selection",
    "signals",
    "train",
)


def __getattr__(name: str) -> ModuleType:
    # Loaded on first use, so that `import saltus` does not bring torch with it.
    if name in _SUBPACKAGES:
        return importlib.import_module(f"saltus.{name}")
    raise AttributeError(f"module 'saltus' has no attribute {name!r}")
