"""A recipe as the loop sees it: stages, each with a source, a way to give credit, and an objective."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from saltus import logs
from saltus.credit import Assignment, Context, Credit
from saltus.errors import SaltusError
from saltus.objectives import Objective, Term
from saltus.objectives.terms import imitation
from saltus.records import Episode, Task
from saltus.rollout import Arena
from saltus.rollout.frozen import AnyArena
from saltus.rollout.local import LocalSpeaker
from saltus.rollout.teachers import TEACHERS, Replay
from saltus.seeds import derive
from saltus.signals import Judge, Means
from saltus.signals.stage import Signals
from saltus.train import slots
from saltus.train.settings import Recipe, TrainSettings
from saltus.train.sources import Source
from saltus.train.sources.rollouts import Supplies
from saltus.train.speaking import check_writer, ledger_in, make_writer
from saltus.train.tasks import Tasks, order_of


@dataclass(frozen=True)
class Stage:
    name: str
    source: Source
    signals: Signals
    credit: Callable[[Sequence[Episode], Context], Assignment]
    objective: Objective
    settings: TrainSettings
    start: int = 0
    """Updates are numbered through the whole run. This many come before the stage."""

    @property
    def end(self) -> int:
        return self.start + self.settings.updates


def make_source(recipe: Recipe, arena: AnyArena, tasks: Tasks, folder: Path | None) -> Source:
    order = order_of(arena.make_env, tasks.splits["train"], derive(recipe.seed, "train"))
    actor = LocalSpeaker(arena.engine) if isinstance(arena, Arena) else arena.speaker
    supplies = Supplies(
        arena,
        order,
        tasks,
        make_writer(recipe, actor, ledger_in(folder, recipe)),
        recipe.agent.get("instruction", ""),
    )
    if not isinstance(source := slots.SOURCE.bind(recipe.source)(supplies), Source):
        raise SaltusError(f"the source {recipe.source['name']} must be a subclass of saltus.train.Source")
    if source.writes and folder:
        check_writer(recipe)
    return source


def make_stages(recipe: Recipe, arena: Arena, source: Source) -> list[Stage]:
    tasks = source.supplies.tasks.splits["train"]
    estimator, objective = slots.make_estimator(recipe.credit), slots.make_objective(recipe.objective)
    signals = make_signals(recipe, arena, tasks, recipe.signals)
    main = Stage("train", source, signals, estimator, objective, recipe.train, start=recipe.warmup.updates)
    return [_warmup(recipe, arena, source), main] if recipe.warmup.updates else [main]


def make_signals(recipe: Recipe, arena: Arena, tasks: list[Task], tables: Mapping[str, Any]) -> Signals:
    means = Means(arena, Judge(recipe.judge, arena.engine), {task.id: task for task in tasks})
    return Signals(slots.bind_signals(tables), means)


def _warmup(recipe: Recipe, arena: Arena, main: Source) -> Stage:
    warmup, tasks = recipe.warmup, main.supplies.tasks.splits["train"]
    kind = slots.SOURCE.bind(recipe.source) if main.warms_up and warmup.teacher in TEACHERS else Source
    if warmup.teacher in TEACHERS:
        arena = replace(arena, teacher=TEACHERS[warmup.teacher])
    else:
        stored = _demonstrations(Path(warmup.teacher))
        main.supplies.tasks.refuse_held_out(stored, "warmup.teacher")
        tasks = [Task(episode.task_id, {"index": index}) for index, episode in enumerate(stored)]
        whole = arena.settings.model_copy(update={"max_turns": max(len(episode.steps) for episode in stored)})
        arena = replace(arena, make_env=partial(Replay, stored), teacher=TEACHERS["expert"], settings=whole)
    order = order_of(arena.make_env, tasks, derive(recipe.seed, "warmup"))
    singly = arena.settings.model_copy(update={"tasks": warmup.episodes, "group_size": 1})
    source = kind(replace(main.supplies, arena=replace(arena, settings=singly), order=order))
    rate = warmup.learning_rate or recipe.train.learning_rate
    plain = {
        "updates": warmup.updates,
        "learning_rate": rate,
        "schedule": "constant",
        "epochs": 1,
        "minibatches": 1,
    }
    none, settings = make_signals(recipe, arena, [], {}), recipe.train.model_copy(update=plain)
    return Stage("warmup", source, none, _imitate_all, Objective([Term(imitation)]), settings)


def _demonstrations(path: Path) -> list[Episode]:
    episodes = logs.read(path)
    if not episodes or not all(episode.steps for episode in episodes):
        raise SaltusError(f"warmup.teacher: {path} must hold episodes, each with at least one step")
    return episodes


def _imitate_all(episodes: Sequence[Episode], context: Context) -> Assignment:
    return Assignment(
        [None if episode.broken else Credit(np.ones(len(episode.steps))) for episode in episodes], {}, []
    )
