"""Small tasks and short runs, for the tests of episode sources."""

from functools import partial

import pytest

from saltus import Task, logs
from saltus.envs import Observation
from saltus.rollout import Arena, RolloutSettings, chat
from saltus.train import train
from saltus.train.sources.base import SourceContext
from saltus.train.stages import Stage
from saltus.train.tasks import TaskOrder, Tasks
from support.games import calls_of
from support.models import make_engine
from support.runs import QUICK, Doors, metrics_of, outcome
from support.shipped import shipped


class Corridor:
    """Task n is won by saying "on" n times. Task 4 cannot be won, and ends after nine moves like any."""

    instructions, instant = "Walk.", True

    def __init__(self, moves: int = 9):
        self.moves = moves

    def tasks(self, split):
        return [Task(f"{split} {n}", {"n": n, "infeasible": n == 4, "split": split}) for n in (1, 2, 3, 4)]

    def reset(self, task, seed):
        self.left, self.taken = 99 if task.data["infeasible"] else task.data["n"], 0
        return Observation(f"length {task.data['n']}", ("on", "wait", "rest"))

    def step(self, action):
        self.left, self.taken = self.left - (action == "on"), self.taken + 1
        return Observation("dark", ("on", "wait", "rest")), float(not self.left), self.over()

    def over(self):
        return not self.left or self.taken == self.moves

    def expert(self):
        return "on"


class Hinted(Doors):
    def step(self, action):
        return "shut", 0.0, True


SMALL = {
    "model.name": "tiny-16x1",
    "deterministic": True,
    "env.name": "support.sources:Corridor",
    "rollout": {"tasks": 4, "group_size": 4, "temperature": 20},  # Nearly random play.
    "warmup": {"updates": 1, "episodes": 2},
    "train.updates": 5,
    "eval": {"tasks": 4, "every": 0},
}


def updates(folder, stage="train"):
    """Each one's metrics and episodes."""
    rows = [row for row in metrics_of(folder) if row["stage"] == stage]
    return [(row, logs.read(folder / f"episodes/update-{row['update']:06d}.jsonl")) for row in rows]


UNPAID = {"env.name": "support.runs:Doors", "env.prize": 0.0, "warmup.updates": 0}


def losses(episode):
    return [bool(call.scored) for call in calls_of(episode)]


def source_of(method, env, tasks, changes=(), /, **rollout):
    """The method's source as it ships, playing with a random model that sees no history."""
    arena = Arena(make_engine(), env, partial(chat, history=0), RolloutSettings(**rollout))
    splits = Tasks({"train": tasks, "validation": tasks}, None, False)
    return shipped(method, changes).source(SourceContext(arena, TaskOrder(tasks, 0), splits, None, ""))


def quick_run(folder, method, changes=(), out="run", **options):
    """Train a method for two updates on `Doors`. Returns the metrics and the episodes."""
    (folder / "quick.toml").write_text(QUICK)
    short = {"method": method, "warmup.updates": 0, "train.updates": 2, "eval.every": 0}
    train(folder / "quick.toml", short | dict(changes), out=folder / out, **options)
    files = sorted((folder / out / "episodes").glob("*"))
    return metrics_of(folder / out), [episode for file in files for episode in logs.read(file)]


def assert_resumes(name, changes, whole, folder, done):
    """A run that is interrupted after `done` updates, and resumed, ends as the run in `whole` did."""
    prepare = Stage.prepare

    def interrupted(stage, played, update, memory):
        prepared = prepare(stage, played, update, memory)  # The memory has changed by now.
        if update > done:
            raise KeyboardInterrupt
        return prepared

    with pytest.MonkeyPatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Stage, "prepare", interrupted)
        train(name, changes, out=folder)
    assert len(metrics_of(folder)) == done
    train(folder, resume=True)
    assert outcome(folder) == outcome(whole)
    assert (folder / "source.json").read_text() == (whole / "source.json").read_text()
