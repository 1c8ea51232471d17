"""A run on a log keeps the tasks that it has held out, however the log would be split now."""

import json
from dataclasses import replace

from saltus.envs import Split
from saltus.envs.log import log_of
from saltus.errors import SaltusError, describe
from saltus.logs.training import line_name
from saltus.recipe.layers import load_settings
from saltus.records import Task
from saltus.rollout.arena import Arena
from saltus.train.folder import RunFolder
from saltus.train.tasks import Tasks


def as_tested(folder: RunFolder, tasks: Tasks, arena: Arena) -> Tasks:
    """The run's own test and validation tasks, and for training all that says something else.

    A run of format 1 may have split its log by the names of tasks, and named them by file and record.
    """
    if not (path := folder.held_out / "tasks.json").exists() or not (log := log_of(arena.make_env)):
        return tasks
    try:
        stored = json.loads(path.read_bytes())
        listed: dict[Split, list[str]] = {"test": stored["test"], "validation": stored["validation"]}
    except (ValueError, LookupError, TypeError) as error:
        raise SaltusError(f"{path} is damaged ({describe(error):.200}); restore it from a copy") from None
    counts = {"test": load_settings(folder.recipe, {}).eval.tasks, "validation": len(listed["validation"])}
    if all(
        ids == [task.id for task in tasks.splits[split][: counts[split]]] for split, ids in listed.items()
    ):
        return tasks
    members: dict[str | None, list[int]] = {}
    for i, episode in enumerate(log.episodes):
        for name in {episode.task_id, line_name(episode)}:
            members.setdefault(name, []).append(i)
    names = [name for ids in listed.values() for name in ids]
    if missing := [name for name in names if name not in members]:
        raise SaltusError(
            f"{folder.path} held out the task {missing[0]!r}, which its log no longer has; "
            "put the log back as and where it was, or start a new run with another --out"
        )
    held_out = {i for name in names for i in members[name]}
    free = {i for family in log.families.members if held_out.isdisjoint(family) for i in family}
    train = [task for split in tasks.splits.values() for task in split if task.data["index"] in free]
    if not train:
        raise SaltusError(f"every task of the log says the same as one that {folder.path} has held out")
    kept = {
        split: [Task(name, {"index": members[name][0], "members": members[name]}) for name in ids]
        for split, ids in listed.items()
    }
    return replace(tasks, splits={"train": train, **kept})
