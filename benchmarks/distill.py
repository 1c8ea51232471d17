"""Counts the episodes that a student needs to learn a task: from reward, from a teacher, and from both.

    python benchmarks/distill.py OUT [--task NAME] [--tiny] [--seeds N] [--json]

It first trains the teacher, SmolLM2-360M, from reward. Each student is SmolLM2-135M, with the recipe's own
batch, warm-up and learning rate. It takes about 25 minutes of one Zen 5 core. Run it again with the same OUT
to resume.
"""

import argparse
import json
import logging
from pathlib import Path
from statistics import fmean
from typing import Any

from records import read_lines, training_metrics

from saltus.train import train

TEACHER = "HuggingFaceTB/SmolLM2-360M-Instruct"
TEACHER_SEED, FIRST_SEED = 100, 10
TASKS = {"lake": (0.6, 40), "quiz": (0.9, 30), "small_quiz": (0.9, 30)}
"""The success in validation to reach, and each student's updates."""


def arms(teacher: Path) -> dict[str, dict[str, Any]]:
    taught = {"signals.teacher.model": str(teacher)}
    return {
        "grpo": {"method": "grpo"},
        "lava": {"method": "lava"},
        "distill": {"method": "distill", **taught},
        "grpo+distill": {"method": "grpo", "objective.reverse_kl.weight": 1.0, **taught},
    }


def played(run: Path, until: float = float("inf")) -> int:
    """Count a run's training episodes up to an update, without the warm-up's."""
    return sum(row["episodes"] for row in training_metrics(run) if row["update"] <= until)


def curve_of(run: Path) -> list[tuple[int, float]]:
    """List the episodes so far, and the success, at each validation."""
    rows = read_lines(run / "held_out/validation.jsonl")
    return [(played(run, row["update"]), row["success"]) for row in rows]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("out", type=Path)
    parser.add_argument("--tiny", action="store_true", help="use tiny models, as for small_quiz")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--task", choices=TASKS, default="lake")
    parser.add_argument("--json", action="store_true", help="end with the curves, as one line of JSON")
    arguments = parser.parse_args()
    logging.basicConfig(level=logging.ERROR)
    recipe, teacher = arguments.task, arguments.out / "teacher"
    target, updates = TASKS[recipe]

    larger = {"model.name": "tiny-128x2" if arguments.tiny else TEACHER, "train.updates": 60}
    summary = train(recipe, larger | {"seed": TEACHER_SEED, "eval.every": 10}, out=teacher, resume=True)
    print(f"The teacher: {summary.after}, after {played(teacher):,} episodes that no student is charged for")
    if (summary.after.success or 0) < target:
        raise SystemExit("The teacher is below the target, so no student could learn to reach it from it.")

    common = {
        "train.updates": updates,
        "train.schedule": "constant",
        "eval": {"every": 2, "validation_tasks": 64, "attempts": 1},
    }
    common |= {"model.name": "tiny"} if arguments.tiny else {}
    curves: dict[str, list[list[tuple[int, float]]]] = {}
    print(f"\n| Learns from | Episodes to {target:.0%}, by seed | Last validation, mean |")
    print("|---|---|---|")
    for name, changes in arms(teacher).items():
        for seed in range(FIRST_SEED, FIRST_SEED + arguments.seeds):
            run = arguments.out / f"{name}-{seed}"
            train(recipe, changes | common | {"seed": seed}, out=run, resume=True)
            curves.setdefault(name, []).append(curve_of(run))
        needed = [
            next((f"{n:,}" for n, success in curve if success >= target), f"over {curve[-1][0]:,}")
            for curve in curves[name]
        ]
        last = fmean(curve[-1][1] for curve in curves[name])
        print(f"| `{name}` | {'; '.join(needed)} | {last:.1%} |", flush=True)
    if arguments.json:
        print(json.dumps(curves))


if __name__ == "__main__":
    main()
