"""How fast the tiny model learns under each method, with a learning rate tuned for each.

    python benchmarks/credit_learning.py [--only ENV...] [--methods NAME...] [--out DIR] [--json]

It takes about an hour on one core, and resumes where it stopped.
"""

import json
import logging
from pathlib import Path
from typing import Any

import numpy as np
from credit_arenas import ARENAS, TUNING_SEED, parser

from saltus.audit import compare, merge

METHODS = {
    "grpo": {},
    "gigpo": {},
    "gagpo": {},
    "graphgpo": {"credit.gamma": 0.7, "credit.divide_by_std": False},  # Far better than its defaults here.
    "bellman": {},
}
RATES = (5e-4, 1e-3, 2e-3)
COMMON = {
    "model.name": "tiny",
    "rollout.tasks": 8,
    "objective.entropy.weight": 0.1,
    "warmup": {"updates": 4, "episodes": 16, "learning_rate": 1e-3},
    "train.schedule": "constant",
    "eval": {"every": 0, "tasks": 200},
    "output": {"max_episodes": 0, "checkpoint_every": 1000},
}
WINDOW = 10
"""Updates over which success is averaged."""


def best_rate(name: str, method: str, updates: int, out: Path) -> float:
    recipe, changes = ARENAS[name]
    short = {"seed": TUNING_SEED, "train.updates": updates // 2, "eval": {"every": 0, "tasks": 1}}
    changes = COMMON | changes | METHODS.get(method, {}) | short
    rows = compare(
        recipe, [method], vary={"train.learning_rate": RATES}, seeds=2, changes=changes, out=out
    ).rows
    return float(max(rows, key=lambda row: np.mean(row.curve.y)).variant.rpartition("=")[2])


def measure(name: str, methods: list[str], seeds: int, updates: int, out: Path) -> dict[str, Any]:
    recipe, changes = ARENAS[name]
    rates = {method: best_rate(name, method, updates, out / "tuning") for method in methods}
    for method, rate in rates.items():
        tuned = METHODS.get(method, {}) | {"train.learning_rate": rate, "train.updates": updates}
        compare(recipe, [method], seeds=seeds, changes=COMMON | changes | tuned, out=out / "runs")
    comparison = merge([out / "runs" / method for method in methods])
    comparison.write(out / "runs")
    rows = {row.variant.split()[0]: row for row in comparison.rows}
    window = min(WINDOW, updates)
    curves = {m: np.convolve(row.curve.y, np.full(window, 1 / window), "valid") for m, row in rows.items()}
    goal = 0.8 * max(curve[-1] for curve in curves.values())
    print(f"\n{name}\n{comparison}\nEpisodes to reach {goal:.0%}, 80% of the best final success in training:")
    results = {}
    for method, row in rows.items():
        reached = np.flatnonzero(curves[method] >= goal)
        episodes = int(row.curve.x[reached[0] + window - 1]) if len(reached) else None
        results[method] = {"learning_rate": rates[method], "success": row.success, "episodes": episodes}
        results[method]["training_success"] = final = curves[method][-1]
        print(f"  {method:9} {episodes or 'not reached':>11}; {final:.1%} at the end", flush=True)
    return results


def main() -> None:
    options = parser(__doc__)
    options.add_argument("--methods", nargs="+", default=list(METHODS))
    options.add_argument("--seeds", type=int, default=5)
    options.add_argument("--updates", type=int, default=120)
    options.add_argument("--out", type=Path, default=Path("runs/credit-learning"))
    arguments = options.parse_args()
    logging.getLogger("saltus").setLevel(logging.ERROR)
    results = {
        name: measure(name, arguments.methods, arguments.seeds, arguments.updates, arguments.out / name)
        for name in arguments.only
    }
    if arguments.json:
        print(json.dumps(results))


if __name__ == "__main__":
    main()
