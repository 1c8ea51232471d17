"""Plants a fault in one layer of ANN's demo. Does blame find it, and do critiques speed up the recovery?

    python benchmarks/ann.py OUT [--writer MODEL] [--seeds N...] [--rounds N] [--set KEY=VALUE...]

It resumes where it stopped, and copies of the command share the work.
"""

import argparse
import json
import logging
from collections.abc import Iterator, Sequence
from functools import partial
from itertools import product
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np
import records
from intervals import difference, points

from saltus import Episode, files
from saltus.audit import statistics
from saltus.evolve.method import Proposal
from saltus.methods.ann.network import as_toml, read_network
from saltus.methods.ann.search import ANN
from saltus.parts import parse_assignments
from saltus.recipe.load import load_recipe
from saltus.train import evolve

FAULTS = {
    "solution-terse": (0, "Do not calculate. Reply with one word."),
    "solution-story": (0, "Do not calculate. Describe the weather on that day."),
    "answer-greeting": (1, "Do not give any number. Only thank the solver."),
    "answer-first": (1, "State only how many there were at the start."),
}
"""The layer, and the prompt that replaces its own. Each layer has as many, so blind blame scores a half."""
BLAMED_TASKS = 16


class Blind(ANN):
    """The control: as many proposals, for a random layer, and with no critique."""

    def blame(self, failures: Sequence[Episode]) -> list[Any]:
        layers = [self.lab.draw.choice(self.network.layers) for _ in failures]
        return [SimpleNamespace(critique="", layers=[layer.name]) for layer in layers]

    def critique(self, depth: int, failure: Episode, overall: str) -> str:
        return "Make the team better."


class OnlyBlame(ANN):
    """Writes down the layers that are blamed for each failure in one batch, and changes nothing."""

    def propose(self) -> Iterator[Sequence[Proposal]]:
        [episodes] = self.lab.play([self.given(as_toml(self.network))], self.lab.fresh(BLAMED_TASKS))
        replies = self.blame([episode for episode in episodes if not episode.success])
        files.write_json(self.lab.folder.with_name("blame.json"), [r.layers if r else [] for r in replies])
        yield []


def with_fault(fault: str, out: Path) -> tuple[Path, str]:
    """Write the demo's teams with a fault. Return the file, and the name of the faulty layer."""
    (depth, prompt), network = FAULTS[fault], read_network(Path(load_recipe("ann").agent["file"]))
    [team] = network.layers[depth].teams
    faulty = team.model_copy(update={"nodes": (team.nodes[0].model_copy(update={"prompt": prompt}),)})
    files.write_text(path := out / f"{fault}.toml", as_toml(network.with_teams(depth, [faulty])))
    return path, network.layers[depth].name


def blame(fault: str, changes: dict[str, Any], out: Path) -> records.Row:
    """Give each failure the share of its blame that fell on the faulty layer."""
    teams, layer = with_fault(fault, out.parent)
    evolve("ann", changes | {"agent.file": teams, "eval.tasks": 1}, out=out, resume=True)
    named = map(set, json.loads((out / "blame.json").read_bytes()))
    return {"shares": [(layer in layers) / len(layers) for layers in named if layers]}


def recover(fault: str, changes: dict[str, Any], out: Path) -> records.Row:
    result = evolve("ann", changes | {"agent.file": with_fault(fault, out.parent)[0]}, out=out, resume=True)
    tests = {name: records.wins(out / f"held_out/{name}.jsonl") for name in ("before", "after")}
    return tests | {"proposals": result.proposals}


def report(done: dict[str, records.Row]) -> None:
    def column(arm: str, key: str) -> list[Any]:
        return [record[key] for name, record in done.items() if name.endswith(f"/{arm}")]

    # Every run counts the same, so that always blaming one layer would score a half.
    shares = column("blame", "shares")
    means, rng = np.array([np.mean(run) for run in shares]), np.random.default_rng(0)
    resampled = np.mean([statistics.resamples(len(run), rng) @ run / len(run) for run in shares], axis=0)
    found = points([means.mean(), *statistics.percentile_interval(resampled)])
    print(
        f"Blame on the faulty layer, %: {found}, of {sum(map(len, shares))} failures; by run {means.round(2)}"
    )
    ours, blind = np.array(column("ann", "after")), np.array(column("blind", "after"))
    for name, wins in {
        "With the fault": np.array(column("ann", "before")),
        "ANN": ours,
        "Blind": blind,
    }.items():
        print(f"{name}: {wins.mean():.1%} on the test; by run {wins.mean(1).round(2)}")
    print(f"ANN less blind: {points(difference(ours, blind), '+')}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("out", type=Path)
    parser.add_argument("--writer", default="HuggingFaceTB/SmolLM2-1.7B-Instruct")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1])
    parser.add_argument("--rounds", type=int, default=6, help="the proposals that each search may make")
    parser.add_argument("--set", action="append", default=[], help="change a key of the recipe")
    arguments = parser.parse_args()
    logging.getLogger("saltus").setLevel(logging.ERROR)
    common = {"writer.model": arguments.writer, "budget.rounds": arguments.rounds}
    common |= parse_assignments(arguments.set)
    path, jobs = arguments.out.resolve() / "ann.jsonl", {}
    for seed, fault in product(arguments.seeds, FAULTS):
        for arm, job, method in [
            ("blame", blame, "OnlyBlame"),
            ("ann", recover, ""),
            ("blind", recover, "Blind"),
        ]:
            name = f"{seed}/{fault}/{arm}"
            changes = common | {"seed": seed} | ({"evolve.method": f"{__file__}:{method}"} if method else {})
            jobs[name] = partial(job, fault, changes, path.with_suffix("") / name)
    report(records.finish(path, jobs))


if __name__ == "__main__":
    main()
