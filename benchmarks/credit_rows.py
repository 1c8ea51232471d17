"""The tasks, methods and budgets of the comparison in credit_learning.py."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

HERE = Path(__file__).resolve().parent
OURS, BASELINE = "lava", "grpo"
BEST, SECOND_BEST = "the best published", "the second best published"
"""Whichever of `CANDIDATES` did best in tuning."""

METHODS: dict[str, dict[str, Any]] = {
    "grpo": {},
    "ppo": {"credit.gamma": 0.97, "credit.lam": 0.95},  # Those of its demo.
    "salt": {},
    "gigpo": {},
    "graphgpo": {"credit.gamma": 0.7, "credit.divide_by_std": False},  # The best in credit_quality.py.
    "g2po": {},
    "graft": {"credit.mean_over": "steps", "objective.clipped.clip": 0.2},  # Those of its demo.
    "concal": {},
    "lava": {},
}
CANDIDATES = ("ppo", "graphgpo", "g2po", "graft", "concal")

TUNING_SEEDS = (100, 101)
"""Reported runs use the seeds from 0."""
GRID = {"objective.entropy.weight": (0.1, 0.02, 0.3), "train.learning_rate": (1e-3, 5e-4, 2e-3)}
"""Each key is tuned in turn, with the later ones at their first value."""


@dataclass(frozen=True)
class Row:
    recipe: str
    changes: dict[str, Any] = field(default_factory=dict)
    methods: tuple[str, ...] = tuple(METHODS)
    seeds: int = 5
    test: dict[str, Any] = field(default_factory=lambda: {"eval.tasks": 200})
    is_tiny: bool = True
    """Tiny rows tune each method. The others keep their recipe's settings, and share one warm start."""
    tuning: dict[str, Any] = field(default_factory=dict)
    """Further changes for the tuning runs."""


def _tiny(updates: int, **more: Any) -> dict[str, Any]:
    return {
        "model.name": "tiny",
        "rollout.tasks": 8,
        "warmup": {"updates": 4, "episodes": 16, "learning_rate": 1e-3},
        "train.updates": updates,
        "train.minibatches": 4,
        "train.schedule": "constant",
        "eval.temperature": 1.0,
        **more,
    }


def _larger(name: str, methods: tuple[str, ...], seeds: int, tasks: int, minibatches: int = 2) -> Row:
    changes = {"train.minibatches": minibatches}  # Choosing a method would reset it, if the recipe had it.
    return Row(str(HERE / "credit" / f"{name}.toml"), changes, methods, seeds, {"eval.tasks": tasks}, False)


SLIPPERY = {
    "env.slippery": True,
    "env.p": 0.95,
    "env.max_steps": 40,
}  # With more holes, no policy gains much.
ROWS = {
    "lake": Row("lake", _tiny(60)),
    "slippery": Row(
        "lake",
        _tiny(90, **SLIPPERY),
        test={"eval.tasks": 40, "eval.attempts": 10},
        tuning={"train.updates": 60},
    ),
    "house": Row("house", _tiny(40)),
    "guess": Row(str(HERE.parent / "examples/guess.toml"), _tiny(60, warmup={}, **{"rollout.tasks": 16})),
    "alfworld_tiny": _larger(
        "alfworld_tiny", ("grpo", "lava", "salt", "gigpo", BEST, SECOND_BEST), 3, 274, 4
    ),
    "orders": _larger("orders", ("grpo", "lava", BEST, SECOND_BEST), 3, 200),
    "alfworld": _larger("alfworld", ("grpo", "lava", "salt"), 2, 274),
}
