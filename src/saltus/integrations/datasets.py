"""Converting an environment's tasks to the rows of another trainer's data set, and back."""

import json
from collections.abc import Callable, Mapping
from typing import Any, get_args

from saltus.envs import Environment, Split
from saltus.errors import SaltusError, describe, unknown
from saltus.recipe.environments import BoundEnv
from saltus.records import Task
from saltus.rollout import Attempt, RolloutSettings
from saltus.seeds import derive
from saltus.train.tasks import load_tasks

COLUMN = "saltus_task"

Env = str | Callable[[], Environment]
"""An environment's name, as in a recipe, or a callable that returns a new instance."""


def env_maker(env: Env) -> Callable[[], Environment]:
    if isinstance(env, str):
        return BoundEnv({"name": env}).build()
    if not callable(env):
        raise SaltusError("each episode needs an environment of its own; pass the class, not an instance")
    return env


def task_rows(env: Env, split: Split, count: int | None) -> list[dict[str, Any]]:
    if split not in get_args(Split):
        raise unknown("split", split, get_args(Split))
    tasks = load_tasks(env_maker(env), RolloutSettings().step_timeout).splits[split][:count]
    if not tasks:
        raise SaltusError(f"the environment has no {split} tasks; choose another split")
    return [{"prompt": task.id, COLUMN: _serialised(task, split)} for task in tasks]


def _serialised(task: Task, split: Split) -> str:
    """A task as JSON text, since a table would give every task the keys of all the others."""
    try:
        return json.dumps({"id": task.id, "data": dict(task.data), "split": split})
    except TypeError as error:
        raise SaltusError(f"the data of task {task.id!r} must be JSON values ({describe(error)})") from None


def attempt_at(row: Mapping[str, Any], seed: int, group: str, member: int) -> Attempt:
    """The rollout for a row. `seed` is the group's; a held-out task ignores it, and always starts alike."""
    if COLUMN not in row:
        raise SaltusError(f"the data set has no {COLUMN} column; make it with task_dataset")
    fields = json.loads(row[COLUMN])
    task = Task(fields["id"], fields["data"])
    env_seed = derive(task.id, seed) if fields["split"] == "train" else derive(task.id)
    return Attempt(task, env_seed, f"{group}.{member}", group)
