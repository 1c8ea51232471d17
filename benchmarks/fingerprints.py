"""Fingerprint a short deterministic run of each bundled recipe, to show that a refactoring changes nothing.

    python benchmarks/fingerprints.py before.json [NAME ...]
    python benchmarks/fingerprints.py after.json [NAME ...] --against before.json

Floating-point results depend on the processor and on torch, so record both files on one machine.
"""

import argparse
import hashlib
import json
import logging
import tempfile
from pathlib import Path
from typing import Any

import torch

import saltus
from saltus import logs
from saltus.recipe.load import load_recipe
from saltus.train import evolve, train

SHORT: dict[str, Any] = {
    "model.name": "tiny",
    "deterministic": True,
    "rollout.tasks": 4,
    "rollout.reply_tokens": 6,
    "train.learning_rate": 0.01,
    "eval.tasks": 2,
    "eval.validation_tasks": 2,
    "eval.attempts": 1,
    "eval.every": 0,
}
# Applied where a recipe has the key, with a larger value.
AT_MOST = {
    "warmup.updates": 2,
    "warmup.episodes": 4,
    "train.updates": 3,
    "critic.head_start": 1,
    "critic.steps": 2,
    "critic.turns": 4,
    "select.states": 6,
    "source.tasks": 6,
    "source.after": 1,
    "source.prune_every": 1,
    "source.evolve_every": 2,
    "budget.rounds": 2,
    "evolve.minibatch": 2,
    "evolve.least_scores": 2,
}


def shortened(name: str) -> dict[str, Any]:
    tables = load_recipe(name).model_dump()
    changes = dict(SHORT)
    for key, most in AT_MOST.items():
        table, setting = key.split(".")
        if (tables[table].get(setting) or 0) > most:
            changes[key] = most
    for stage, settings in tables["stages"].items():
        changes[f"stages.{stage}.train.updates"] = 1
        if settings["source"].get("tasks"):
            changes[f"stages.{stage}.source.tasks"] = 6
    if tables["env"]["name"] == "lake":  # Small enough for a random model to win now and then.
        changes |= {"env.size": 3, "env.max_steps": 12, "train.learning_rate": 1e-3}
    if tables["writer"]["model"]:
        changes |= {"writer.model": None, "writer.text_chars": 20}
    return changes


def digest(value: object) -> str:
    return hashlib.sha256(value if isinstance(value, bytes) else repr(value).encode()).hexdigest()[:12]


def fingerprint(name: str, run: Path) -> dict[str, Any]:
    changes = shortened(name)
    (evolve if load_recipe(name).evolve else train)(name, changes, out=run)
    rows = [json.loads(line) for line in (run / "metrics.jsonl").read_text().splitlines()]
    files = sorted(path for folder in ("episodes", "held_out") for path in (run / folder).glob("*.jsonl"))
    episodes = [episode for path in files if path.stat().st_size for episode in logs.read(path)]
    return {
        "weights": digest([digest(path.read_bytes()) for path in sorted(run.glob("model/**/*.safetensors"))]),
        "metrics": digest([sorted((k, v) for k, v in row.items() if "seconds" not in k) for row in rows]),
        "actions": digest([[step.action for step in episode.steps] for episode in episodes]),
        "updates_with_a_gradient": sum(bool(r.get("grad_norm")) for r in rows if r.get("stage") != "warmup"),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("out", type=Path)
    parser.add_argument("names", nargs="*", help="by default, those of the file given as --against")
    parser.add_argument("--against", type=Path)
    arguments = parser.parse_args()
    expected = json.loads(arguments.against.read_text()) if arguments.against else {}
    results = json.loads(arguments.out.read_text()) if arguments.out.exists() else {}
    torch.set_num_threads(1)
    logging.disable(logging.WARNING)
    differing = []
    for name in arguments.names or expected:
        with tempfile.TemporaryDirectory() as folder:
            try:
                results[name] = fingerprint(name, Path(folder, "run"))
            except saltus.SaltusError as error:
                results[name] = {"refused": str(error)}
        arguments.out.write_text(json.dumps(results, indent=1))
        if name in expected and results[name] != expected[name]:
            differing.append(name)
        print(name, results[name], f"DIFFERS from {expected[name]}" if name in differing else "", flush=True)
    raise SystemExit(f"These differ: {', '.join(differing)}" if differing else 0)


if __name__ == "__main__":
    main()
