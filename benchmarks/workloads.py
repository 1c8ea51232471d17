"""The updates that the benchmarks time, and what both trainers' sides have in common."""

import json
import resource
import subprocess
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
LORA_RANK = 16
LEARNING_RATE = 1e-5
NO_CLIPPING = 1e9  # The norm is still computed, but the gradients can be compared as they are.


@dataclass(frozen=True)
class Workload:
    env: dict[str, Any]
    agent: dict[str, Any]
    tasks: int
    group_size: int = 8
    temperature: float = 1.0
    reply_tokens: int = 48
    model: dict[str, Any] = field(default_factory=dict)


# The untrained model would repeat one choice, and a group would be one path. A high temperature makes
# its play nearly random, which is when a tree shares least.
HOT = 8.0
HOUSE = {"name": "house", "max_steps": 8}
THINK = (
    "You are in a house. Before each move, think aloud at length about what you see and where to search next."
)

WORKLOADS = {
    "revisit": Workload({"name": "lake"}, {"history": 0}, tasks=8, temperature=HOT),
    "chat": Workload(HOUSE, {}, tasks=2, temperature=HOT),
    "reasoning": Workload(
        {**HOUSE, "max_steps": 3}, {"use_choices": False, "cut_off": "send", "system": THINK}, tasks=2
    ),
    "frozen_trunk": Workload(HOUSE, {}, tasks=2, temperature=HOT, model={"top_layers": 12}),
}


def advantage(episode: int) -> float:
    """Fixed and never 0, so that neither trainer can skip anything."""
    return (1.0, -0.5, 0.25, -1.0, 0.75)[episode % 5]


def peak_megabytes() -> float:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10)


def best_time(work: Callable[[], object], repeats: int = 5) -> float:
    times = []
    for _ in range(repeats + 1):
        start = time.perf_counter()
        work()
        times.append(time.perf_counter() - start)
    return min(times[1:])


def in_child(script: object, *arguments: object) -> Any:
    """Run a script in a process of its own, so that its peak memory is its own. Its last line is JSON."""
    done = subprocess.run([sys.executable, *map(str, [script, *arguments])], capture_output=True, text=True)
    if done.returncode:
        sys.exit(f"{script} failed:\n{done.stderr[-4000:]}")
    return json.loads(done.stdout.splitlines()[-1])
