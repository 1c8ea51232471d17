"""Compares methods of credit by training with them: on four tiny tasks, on ALFWorld, and on a tool task.

    python benchmarks/credit_learning.py OUT [--rows NAME...] [--json]

The whole takes about 9 hours of a Zen 5 core. It resumes where it stopped, and copies of the command share
the work, so start one for each core. The ALFWorld rows read the games in $ALFWORLD_DATA. OUT gets every run,
and for each row a table, a plot, and ROW.jsonl with a line for each finished run. Ours are in
benchmarks/credit/results: copy them into OUT to skip those runs.
"""

import argparse
import json
import logging
import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from statistics import fmean
from typing import Any, NamedTuple

import records
from credit_results import Record, report
from credit_rows import BEST, CANDIDATES, GRID, METHODS, ROWS, SECOND_BEST, TUNING_SEEDS
from filelock import FileLock

from saltus.train import evaluate, train

WARM_START_SEED = 1000


class Job(NamedTuple):
    out: Path
    row: str
    name: str
    changes: dict[str, Any]
    is_tested: bool = True
    start: "Job | None" = None
    """The run whose weights this one starts from."""

    @property
    def folder(self) -> Path:
        return self.out / self.row / self.name

    def train(self) -> str:
        """Train, or resume, and return the folder of the weights."""
        row = ROWS[self.row]
        changes = row.changes | self.changes | records.LAST_WEIGHTS
        changes |= {"eval.tasks": 1, "output.checkpoint_every": 1000 if row.is_tiny else 5}
        if self.start:
            with FileLock(f"{self.start.folder}.lock"):
                changes |= {"model.name": self.start.train(), "warmup.updates": 0}
        return train(row.recipe, changes, out=self.folder, resume=True).weights

    def run(self) -> records.Row:
        self.train()
        test, updates = self.folder / "test.jsonl", records.training_metrics(self.folder)
        if self.is_tested and not test.exists():
            evaluate(self.folder, ROWS[self.row].test, out=test, trust_code=True)
        episodes, success = [int(u["episodes"]) for u in updates], [round(u["success"], 4) for u in updates]
        return Record(episodes, success, records.wins(test) if self.is_tested else [])._asdict()


def finish(jobs: Iterable[Job]) -> list[Record]:
    """Run jobs of one row, unless they have a record."""
    first, *_ = jobs = list(jobs)
    done = records.finish(first.out / f"{first.row}.jsonl", {job.name: job.run for job in jobs})
    return [Record(**done[job.name]) for job in jobs]


def method_settings(method: str) -> dict[str, Any]:
    return {"method": method, **METHODS[method]}


def tune(name: str, out: Path, methods: tuple[str, ...]) -> dict[str, tuple[dict[str, float], float]]:
    """Return each method's best settings on a tiny row, and its mean success in training with them."""
    best = {method: ({key: values[0] for key, values in GRID.items()}, 0.0) for method in methods}

    def jobs(method: str, settings: dict[str, float]) -> list[Job]:
        label, changes = "-".join([method, *map(str, settings.values())]), method_settings(method) | settings
        changes |= ROWS[name].tuning
        return [Job(out, name, f"tuning/{label}/{s}", changes | {"seed": s}, False) for s in TUNING_SEEDS]

    def score(method: str, settings: dict[str, float]) -> float:
        return fmean(fmean(record.success) for record in finish(jobs(method, settings)))

    for key, values in GRID.items():
        tried = {method: [best[method][0] | {key: value} for value in values] for method in methods}
        finish([job for method in methods for settings in tried[method] for job in jobs(method, settings)])
        for method in methods:
            best[method] = max(((s, score(method, s)) for s in tried[method]), key=lambda pair: pair[1])
    return best


def ranked_candidates(out: Path) -> list[str]:
    """Rank by success in tuning, as a share of the best candidate's on each tiny row."""
    tuned = [tune(name, out, CANDIDATES) for name, row in ROWS.items() if row.is_tiny]
    shares = [{m: row[m][1] / max(score for _, score in row.values()) for m in CANDIDATES} for row in tuned]
    return sorted(CANDIDATES, key=lambda method: -fmean(row[method] for row in shares))


def compare(name: str, out: Path) -> dict[str, Any]:
    row, seeds = ROWS[name], range(ROWS[name].seeds)
    starts = [
        Job(out, name, f"start/{seed}", {"method": "grpo", "train.updates": 0, "seed": seed})
        for seed in (seeds if row.is_tiny else [WARM_START_SEED])
    ]
    started = finish(starts)
    settings: Mapping[str, Mapping[str, Any]]
    if row.is_tiny:
        settings = {method: tuned for method, (tuned, _) in tune(name, out, row.methods).items()}
    else:
        ranked = ranked_candidates(out) if BEST in row.methods else []
        names = dict(zip((BEST, SECOND_BEST), ranked, strict=False))
        settings = {names.get(method, method): {} for method in row.methods}
    start = None if row.is_tiny else starts[0]
    # Seed by seed, so that what is finished is a fair comparison.
    done = finish(
        Job(out, name, f"{method}/{seed}", {**method_settings(method), **tuned, "seed": seed}, start=start)
        for seed in seeds
        for method, tuned in settings.items()
    )
    runs = {method: done[number :: len(settings)] for number, method in enumerate(settings)}
    return report(name, started, runs, settings if row.is_tiny else {}, out / name)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("out", type=Path)
    parser.add_argument("--rows", nargs="+", choices=ROWS, default=list(ROWS))
    parser.add_argument("--json", action="store_true", help="end with one line of JSON")
    arguments = parser.parse_args()
    if any("alfworld" in name for name in arguments.rows) and "ALFWORLD_DATA" not in os.environ:
        parser.error("set ALFWORLD_DATA to the folder that holds json_2.1.1, or choose other --rows")
    logging.getLogger("saltus").setLevel(logging.ERROR)
    results = {name: compare(name, arguments.out.resolve()) for name in arguments.rows}
    if arguments.json:
        print(json.dumps(results))


if __name__ == "__main__":
    main()
