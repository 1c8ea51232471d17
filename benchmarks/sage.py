"""SAGE against GRPO, and against SAGE with the outcome reward alone: one start and one budget for all."""

import argparse
import tempfile
from collections import defaultdict
from pathlib import Path
from statistics import fmean

from saltus.rollout import Tally
from saltus.train import evaluate, train

ARMS = {
    "GRPO": {"source.name": "rollouts", "credit.method": "grpo"},
    "SAGE, outcome reward alone": {"credit.bonus": 0},
    "SAGE": {},
}


def run(seed: int, folder: Path, changes: dict[str, object]) -> dict[str, Tally]:
    start = train("sage", changes | {"seed": seed, "train.updates": 0}, out=folder / "start")
    results = {"The start": start.after}
    onwards = changes | {"seed": seed, "model.name": start.weights, "model.lora_rank": 0, "warmup.updates": 0}
    for name, arm in ARMS.items():
        results[name] = train("sage", onwards | arm, out=folder / name).after
        if name == "GRPO":
            results["GRPO, tested with a library"] = evaluate(folder / name, {"source.name": "chains"})
    return results


def main(arguments: list[str] | None = None) -> dict[str, list[Tally]]:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument(
        "--updates", type=int, help="of the warm-up and of each arm; by default, the recipe's"
    )
    options = parser.parse_args(arguments)
    changes = dict.fromkeys(("warmup.updates", "train.updates"), options.updates) if options.updates else {}
    results = defaultdict(list)
    for seed in options.seeds:
        with tempfile.TemporaryDirectory() as folder:
            for name, tally in run(seed, Path(folder), changes).items():
                results[name].append(tally)
    print("| | Tasks | Scenarios | Steps | Tokens | Skill usage |\n|---|---|---|---|---|---|")
    for name, tallies in results.items():
        rates = [[tally.success for tally in tallies], [tally.scenarios for tally in tallies]]
        cells = [f"{fmean(each):.1%} ({', '.join(f'{100 * rate:.0f}' for rate in each)})" for each in rates]
        cells += [
            f"{fmean(tally.steps for tally in tallies):.2f}",
            f"{fmean(tally.tokens for tally in tallies):.1f}",
        ]
        usage = [rate for tally in tallies if (rate := tally.skills["usage"]) is not None]
        print(f"| {name} | {' | '.join(cells)} | {f'{fmean(usage):.0%}' if usage else ''} |")
    return results


if __name__ == "__main__":
    main()
