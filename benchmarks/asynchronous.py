"""Sampling ahead against synchronous training, and the driver's memory, on a two-node Ray cluster.

    python benchmarks/asynchronous.py [--only pace|crowd] [--updates 14] [--seconds 1.0]

The tiny model plays an environment that only waits. `pace` has 16 episodes an update, of 1 to 4 steps, and
each reset, step and verdict takes a log-normal time around `--seconds` / 4. `crowd` has 1,000 live episodes.
"""

import argparse
import asyncio
import json
import random
import tempfile
import time
from pathlib import Path
from statistics import fmean

import psutil
from two_nodes import TwoNodes

from saltus.envs import Observation, Outcome


class Sluggish:
    """A slow environment that rewards "yes" at every step. Its signal `live` counts its worker's episodes."""

    instant = True
    live = 0

    def __init__(self, seconds: float = 1.0, spread: float = 0.8, steps: int = 4) -> None:
        self.seconds, self.spread, self.steps = seconds, spread, steps
        Sluggish.live += 1

    async def reset(self, task: object, seed: int) -> Observation:
        self.rng, self.agreed = random.Random(seed), True
        self.left = self.rng.randint(1, self.steps)
        await self._wait()
        return Observation("Well?", ("yes", "no"))

    def reseed(self, seed: int) -> None:
        self.rng = random.Random(seed)

    async def step(self, action: str) -> Outcome:
        await self._wait()
        self.left, self.agreed = self.left - 1, self.agreed and action == "yes"
        return Outcome(Observation("Well?", ("yes", "no")), 0.0, not self.left, signals={"live": self.live})

    async def verify(self) -> float:
        await self._wait()
        return float(self.agreed)

    def close(self) -> None:
        Sluggish.live -= 1

    async def _wait(self) -> None:
        await asyncio.sleep(self.seconds / 4 * self.rng.lognormvariate(0, self.spread))


def run(nodes: TwoNodes, out: Path, changes: dict[str, object]) -> list[dict[str, float]]:
    """Train, and return each update's metrics, with the time at which it ended and the driver's memory."""
    common = {"env.name": f"{Path(__file__).resolve()}:Sluggish", "model.name": "tiny", "warmup.updates": 0}
    common |= {"eval.tasks": 1, "eval.every": 0, "output.max_episodes": 0, "output.checkpoint_every": 1000}
    common |= {"cluster.address": nodes.address, "cluster.env_workers": 1, "cluster.samplers": 1}
    recipe, log = out.with_suffix(".toml"), out.with_suffix(".log")
    recipe.write_text("".join(f"{key} = {json.dumps(value)}\n" for key, value in (common | changes).items()))
    pid = nodes.ask("start", log, ["-m", "saltus", "train", recipe, "--out", out])
    rows, metrics = [], out / "metrics.jsonl"
    while (status := nodes.ask("status", pid)) is None:
        lines = metrics.read_text().split("\n")[:-1] if metrics.exists() else []
        for line in lines[len(rows) :]:
            now = {"time": time.monotonic(), "MiB": psutil.Process(pid).memory_info().rss / 2**20}
            rows.append(json.loads(line) | now)
        time.sleep(0.1)
    if status:
        raise SystemExit(log.read_text())
    return rows


def pace(nodes: TwoNodes, folder: Path, updates: int, seconds: float) -> dict[str, float]:
    """The first three updates are left out, since the pipeline fills during them."""
    rates = {}
    for staleness in (0, 2):
        changes = {"env.seconds": seconds, "train.updates": updates, "cluster.staleness": staleness}
        rows = run(
            nodes, folder / f"pace-{staleness}", changes | {"rollout.tasks": 4, "rollout.group_size": 4}
        )
        episodes = sum(row["episodes"] for row in rows[3:])
        rates[f"episodes an hour at staleness {staleness}"] = (
            3600 * episodes / (rows[-1]["time"] - rows[2]["time"])
        )
    synchronous, ahead = rates.values()
    return rates | {"ratio": ahead / synchronous}


def crowd(nodes: TwoNodes, folder: Path, updates: int, seconds: float) -> dict[str, object]:
    changes = {"env.seconds": 24 * seconds, "env.spread": 0.1, "env.steps": 1, "train.updates": updates}
    changes |= {"rollout.tasks": 50, "rollout.group_size": 10, "rollout.concurrency": 1000}
    rows = run(nodes, folder / "crowd", changes | {"cluster.staleness": 2})
    return {
        "episodes": sum(row["episodes"] for row in rows),
        "live, on average": fmean(row["signal_live"] for row in rows[:-2]),
        "the driver's MiB, by update": [round(row["MiB"]) for row in rows],
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--only", choices=["pace", "crowd"])
    parser.add_argument("--updates", type=int, default=14)
    parser.add_argument("--seconds", type=float, default=1.0)
    options = parser.parse_args()
    with TwoNodes() as nodes, tempfile.TemporaryDirectory() as folder:
        for part in (part for part in (pace, crowd) if options.only in (None, part.__name__)):
            print(json.dumps(part(nodes, Path(folder), options.updates, options.seconds)), flush=True)


if __name__ == "__main__":
    main()
