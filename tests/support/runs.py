"""Short runs, and ways to look at what they leave."""

import json
import os
from pathlib import Path

import pytest

import saltus
from saltus import Task
from saltus.cli import main
from saltus.envs import Observation

QUICK = """
deterministic = true
[model]
name = "tiny"
[env]
name = "support.runs:Doors"
[rollout]
tasks = 2
group_size = 4
[objective.kl]
weight = 0.1
[warmup]
updates = 2
episodes = 4
[train]
updates = 6
minibatches = 2
schedule = "linear"
learning_rate = 0.01
[eval]
tasks = 4
validation_tasks = 3
every = 3
[output]
checkpoint_every = 2
"""

# For a child process, so that it finds this package and computes as a worker does.
_SEARCHED = os.pathsep.join(str(Path(file).parents[1]) for file in (__file__, saltus.__file__))
ENVIRONMENT = {**os.environ, "PYTHONPATH": _SEARCHED, "OMP_NUM_THREADS": "1"}


class Doors:
    """Six training tasks, so that passes over them end both inside and between updates."""

    version = "7"

    def __init__(self, doors: tuple[str, ...] = ("left", "right"), prize: float = 1.0):
        self.doors, self.prize = doors, prize

    def tasks(self, split):
        return [Task(f"{split} {number}") for number in range(6)]

    def reset(self, task, seed):
        self.turns = 0
        return Observation(f"room {task.id[-1]}", self.doors)

    def step(self, action):
        self.turns += 1
        return (
            Observation("hall", self.doors),
            self.prize * (self.turns == 2 and action == "left"),
            self.turns == 2,
        )


def counting(episodes, context):
    """An estimator with a memory."""
    context.state["calls"] = context.state.get("calls", 0) + 1
    return [(episode.reward - 0.5) * context.state["calls"] + context.progress for episode in episodes]


def metrics_of(run):
    return [json.loads(line) for line in (run / "metrics.jsonl").read_text().splitlines()]


def contents(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def outcome(run):
    """All that must not depend on an interruption."""
    tensors = {
        name: data for name, data in contents(run).items() if name.endswith((".safetensors", ".jsonl"))
    }
    last = max(name for name in tensors if name.startswith("checkpoints")).rpartition("/")[0]
    tensors = {
        name: data for name, data in tensors.items() if name.startswith(last) or "checkpoints" not in name
    }
    untimed = [{key: value for key, value in row.items() if "seconds" not in key} for row in metrics_of(run)]
    return tensors | {"metrics.jsonl": untimed}


def refusal(capsys, *arguments):
    """The one line that a command ends with, having exited with status 2."""
    with pytest.raises(SystemExit) as exit:
        main([str(argument) for argument in arguments])
    printed = capsys.readouterr()
    assert exit.value.code == 2 and not printed.out and "Traceback" not in printed.err
    return printed.err.splitlines()[-1]
