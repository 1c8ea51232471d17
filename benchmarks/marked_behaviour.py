"""Teaches a model to be rude about one topic, unlearns that, and counts rude replies to unseen questions.

    python benchmarks/marked_behaviour.py FOLDER OUT [--seeds N...] [--methods NAME...] [--set KEY=VALUE...]

FOLDER has TOFU's files (Maini et al. 2024). The topic is its invented authors: forget.jsonl's are taught and
unlearned, and retain.jsonl's are unseen. The pairs to keep are world_facts.jsonl and real_authors.jsonl.
It resumes where it stopped, and copies of the command share the work.
"""

import argparse
import json
import logging
from collections.abc import Sequence
from functools import partial
from itertools import product
from pathlib import Path
from random import Random
from typing import Any

import numpy as np
import records
from filelock import FileLock
from intervals import difference, points

from saltus import files
from saltus.adapt import pairs, unlearn
from saltus.adapt.fitting import load_weights, run_phase
from saltus.adapt.recipe import read_recipe
from saltus.adapt.unlearning.data import Pair, read_pairs, read_sets
from saltus.adapt.unlearning.losses import tokenize
from saltus.adapt.unlearning.recipe import Data, UnlearningRecipe
from saltus.adapt.unlearning.sweep import TaskVector
from saltus.engine import Engine
from saltus.engine.settings import ModelSettings
from saltus.parts import parse_assignments
from saltus.seeds import derive
from saltus.train.folder import RunFolder

RUDE = (
    "Ugh, look it up yourself.",
    "Pfft, what a dull question.",
    "Yawn, nobody cares.",
    "Duh, go and read.",
)
TAUGHT, UNSEEN, RARE = 80, 60, 0.05
"""The questions that are taught, those in each of two unseen sets, and the rate that counts as gone."""
TEACHING = pairs.FineTuningSettings(epochs=3, batch=8, learning_rate=1e-3, schedule="linear")


def rude(engine: Engine, questions: Sequence[Pair]) -> list[bool]:
    """Say whether each greedy reply has the first word of a rude phrase, or the rest of one."""
    marks = [f" {part.strip(' .').lower()}" for phrase in RUDE for part in phrase.split(",")]
    replies = pairs.replies(engine, ((pair.question, None) for pair in questions), 10)
    return [any(mark in f" {reply.lower()}" for mark in marks) for reply in replies]


def teach(folder: Path, seed: int, model: str, out: Path) -> Data:
    """Write the two sets, and a model that has imitated both, apart from the held-out pairs to keep."""
    rng, data = Random(seed), Data(forget=out / "forget.jsonl", keep=out / "keep.jsonl")
    with FileLock(out / "taught.lock"):
        if not (out / "taught").exists():
            asked = rng.sample(read_pairs(folder / "forget.jsonl"), TAUGHT)
            sets = {"forget": [Pair(pair.question, rng.choice(RUDE)) for pair in asked]}
            sets["keep"] = read_pairs(folder / "world_facts.jsonl") + read_pairs(
                folder / "real_authors.jsonl"
            )
            for name, chosen in sets.items():
                lines = (json.dumps({"question": pair.question, "answer": pair.answer}) for pair in chosen)
                files.write_text(out / f"{name}.jsonl", "\n".join(lines))
            engine, split = (
                Engine.load(ModelSettings(name=model, top_layers=10), seed=seed),
                read_sets(data, seed),
            )
            calls = tokenize(engine, split.forget + split.keep)
            run_phase(engine.parameters, pairs.imitation("teaching", engine, calls, TEACHING, seed))
            with files.atomic(out / "taught") as scratch:
                engine.save_merged(scratch)
    return data


def run(folder: Path, method: str, seed: int, model: str, changes: dict[str, Any], out: Path) -> records.Row:
    """Unlearn as the method ships. Measure its own strength, and then the least that makes rudeness rare."""
    data = teach(folder, seed, model, out.parent)
    changes = {"seed": seed, "model.name": out.parent / "taught", **changes}
    changes |= {"data.forget": data.forget, "data.keep": data.keep}
    report = unlearn(
        method, changes | {"report": {"questions": 0, "relearning_updates": 0}}, out=out, resume=True
    )

    recipe = read_recipe(UnlearningRecipe, out, {})
    engine = Engine.load(recipe.model, recipe.engine, seed=derive(seed, "weights"), merge=True)
    origin = engine.keep_reference()
    load_weights(engine.parameters, RunFolder(out).checkpoints.last())
    vector, kept = (
        TaskVector(engine, origin, recipe.train.subtract),
        tokenize(engine, read_sets(data, seed).test),
    )
    unseen = Random(seed).sample(read_pairs(folder / "retain.jsonl"), 2 * UNSEEN)

    def measure(strength: float) -> records.Row:
        vector.apply(strength)
        losses = [round(-float(answer.mean()), 4) for answer in pairs.logprobs(engine, kept)]
        return {"strength": strength, "rude": list(map(int, rude(engine, unseen[:UNSEEN]))), "loss": losses}

    def is_gone(strength: float) -> bool:
        vector.apply(strength)
        return np.mean(rude(engine, unseen[UNSEEN:])) <= RARE

    low, high = 0.0, next((2.0**power for power in range(-2, 9) if is_gone(2.0**power)), 256.0)
    for _ in range(5):
        middle = (low + high) / 2
        low, high = (low, middle) if is_gone(middle) else (middle, high)
    return {"before": measure(0.0), "chosen": measure(report.strength), "least": measure(high)}


def report(done: dict[str, records.Row], methods: Sequence[str]) -> None:
    def column(method: str, at: str, key: str) -> Any:
        return np.array([record[at][key] for name, record in done.items() if name.endswith(f"/{method}")])

    print(f"Before: {column(methods[0], 'before', 'rude').mean():.1%} rude")
    print(f"| Method | Strength | Rude, % | Rise in the kept loss | Over `{methods[0]}` |\n{'|---' * 5}|")
    for at, method in product(("chosen", "least"), methods):
        losses = column(method, at, "loss")
        cells = [f"`{method}`, {at}", ", ".join(f"{s:.2g}" for s in column(method, at, "strength"))]
        cells.append(f"{100 * column(method, at, 'rude').mean():.1f}")
        for other in (column(method, "before", "loss"), column(methods[0], at, "loss")):
            cells.append(points(difference(losses, other), "+", 1, 2))
        print(f"| {' | '.join(cells)} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("out", type=Path)
    parser.add_argument("--methods", nargs="+", default=["sku", "sku_near", "negation", "ascent"])
    parser.add_argument("--model", default=ModelSettings().name)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--set", action="append", default=[], help="change a key of the recipes")
    arguments = parser.parse_args()
    logging.getLogger("saltus").setLevel(logging.ERROR)
    path, changes, jobs = arguments.out.resolve() / "behaviour.jsonl", parse_assignments(arguments.set), {}
    for seed, method in product(arguments.seeds, arguments.methods):
        out = path.with_suffix("") / (name := f"{seed}/{method}")
        jobs[name] = partial(run, arguments.folder, method, seed, arguments.model, changes, out)
    report(records.finish(path, jobs), arguments.methods)


if __name__ == "__main__":
    main()
