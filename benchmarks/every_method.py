"""Trains every method on its demo, as it ships, beside its base method at the same budget.

    python benchmarks/every_method.py OUT [--only NAME...] [--seeds N...] [--publish]

It resumes where it stopped, and copies of the command share the work, so start one for each core. OUT gets
every run, the table, and methods.jsonl with a line for each finished run. Ours is benchmarks/methods.jsonl:
copy it into OUT to train only the methods whose settings have changed since.
"""

import argparse
import json
import logging
from functools import partial
from pathlib import Path
from typing import Any

import records
from every_method_table import Result, publish, table

from saltus import registry
from saltus.recipe.layers import read_tables
from saltus.recipe.load import load_recipe
from saltus.seeds import wide
from saltus.train import train

TINY_LEARNS = ("lake", "house", "small_quiz")
"""The tiny model learns these tasks with their own settings. On `quiz` and `repair` it stays at chance."""
TINY_DEMOS = ("drift", "murphy")
"""Their demos train on `repair` for long enough."""
BASES = {"grpo": None, "sft": None, "dtac": "stepo", "rc_grpo": "grpo", "staged": "grpo"}
"""Any other method's base is the one that it extends or builds on, or else GRPO."""
FOR_BASE = {"rosa2": {"agent.rewrite_tokens": 0}}
"""These undo what the demo sets of the method."""


def methods() -> list[str]:
    """List the methods that `saltus train` runs. The others have benchmarks of their own."""
    entries = [e for e in registry.entries().values() if e.is_method and e.command == "train"]
    return [entry.name for entry in entries if "evolve" not in entry.tables]


def base_of(name: str) -> str | None:
    tables = registry.entries()[name].tables
    return BASES.get(name, tables.get("extends") or tables["about"].get("builds_on", ["grpo"])[0])


def arms(name: str) -> list[dict[str, Any]]:
    """Return the changes to the demo for the method, and then for its base if it has one."""
    task = registry.entries()[name].tables["demo"].get("extends")
    own = records.LAST_WEIGHTS | ({"model.name": "tiny"} if name in TINY_DEMOS or task in TINY_LEARNS else {})
    if not (base := base_of(name)):
        return [own]
    recipe = load_recipe(name)
    changes = own | {"method": base, "train.updates": recipe.updates - recipe.warmup.updates}
    changes |= {"rollout.tasks": recipe.rollout.tasks, "rollout.group_size": recipe.rollout.group_size}
    if base == "grpo" and task and not entropy_bonus(name):  # The method turned off the task's bonus.
        changes |= {"objective.entropy.weight": entropy_bonus(task)} if entropy_bonus(task) else {}
    return [own, changes | FOR_BASE.get(name, {})]


def entropy_bonus(name: str) -> float:
    return read_tables(name, {})[0].get("objective", {}).get("entropy", {}).get("weight", 0)


def run_name(name: str, changes: dict[str, Any]) -> str:
    """Name a run by a digest of its settings, so that methods with the same base and demo share its runs."""
    recipe = load_recipe(name, changes)
    settings = recipe.model_dump(mode="json", exclude={"about", "seed"}, exclude_defaults=True)
    text = json.dumps(settings, sort_keys=True).replace(str(registry.ROOT), "")
    return f"{recipe.env.name}-{wide(text):016x}/{recipe.seed}"


def run(name: str, changes: dict[str, Any], out: Path) -> records.Row:
    summary = train(name, changes, out=out, resume=True)
    updates = records.training_metrics(out)
    return {
        "model": summary.model,
        "start": records.wins(out / "held_out" / ("warmup.jsonl" if summary.warmup else "before.jsonl")),
        "end": records.wins(out / "held_out/after.jsonl"),
        "steps": sum(update.get("environment_steps", 0) for update in updates),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("out", type=Path)
    parser.add_argument("--only", nargs="+", choices=methods(), default=methods(), metavar="NAME")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2], help="ours were tuned from 100 up")
    parser.add_argument("--publish", action="store_true", help="write the figures into the READMEs")
    arguments = parser.parse_args()
    logging.getLogger("saltus").setLevel(logging.ERROR)
    path, jobs, runs = arguments.out.resolve() / "methods.jsonl", {}, {}
    for name in arguments.only:
        seeded = [[changes | {"seed": seed} for seed in arguments.seeds] for changes in arms(name)]
        runs[name] = [[run_name(name, changes) for changes in arm] for arm in seeded]
        for arm, keys in zip(seeded, runs[name], strict=True):
            for changes, key in zip(arm, keys, strict=True):
                jobs[key] = partial(run, name, changes, path.with_suffix("") / key)
    done = records.finish(path, jobs)
    results = [
        Result(name, base_of(name), *([done[key] for key in arm] for arm in runs[name])) for name in runs
    ]
    print(text := table(results))
    (path.parent / "methods.md").write_text(f"{text}\n", encoding="utf-8")
    if arguments.publish:
        publish(results)


if __name__ == "__main__":
    main()
