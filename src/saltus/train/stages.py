"""A recipe as the loop sees it: stages, each with a source, a way to give credit, and an objective."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from random import Random
from typing import Any

from saltus.credit import Estimator
from saltus.engine.ensemble import Ensemble
from saltus.envs.log import read_stored
from saltus.errors import SaltusError, locate
from saltus.evolve.ledger import Ledger
from saltus.logs.training import imitable
from saltus.objectives.objective import Objective
from saltus.parts import Part
from saltus.records import Episode, Task
from saltus.rollout import Arena
from saltus.rollout.frozen import AnyArena
from saltus.rollout.local import LocalSpeaker
from saltus.rollout.rendering import replaying
from saltus.rollout.teachers import TEACHERS
from saltus.seeds import derive
from saltus.signals import Judge, Means
from saltus.signals.stage import Signals, counting
from saltus.train import slots
from saltus.train.cluster.placing import Cluster
from saltus.train.critics import Critic
from saltus.train.learner import Learner
from saltus.train.roles import trained_adapters, warming_up
from saltus.train.settings import MAIN, ObjectiveSettings, Recipe, TrainSettings
from saltus.train.sources import Source
from saltus.train.sources.rollouts import Memory, Supplies
from saltus.train.speaking import check_writer, ledger_in, make_writer
from saltus.train.tasks import Tasks, order_of


@dataclass
class Stage:
    name: str
    recipe: Recipe
    """With this stage's tables in place of the main ones."""
    source: Source
    signals: Signals
    credit: Estimator
    objective: Objective
    start: int = 0
    """Updates are numbered through the whole run. This many come before the stage."""
    critic: Critic | None = None

    @property
    def settings(self) -> TrainSettings:
        return self.recipe.train

    @property
    def end(self) -> int:
        return self.start + self.settings.updates

    def begin(self, before_step: Callable[[], None]) -> Learner:
        """The reference and the critic start from the policy as it is now."""
        engine = self.signals.means.arena.engine
        if isinstance(engine, Ensemble):
            engine.train_only(trained_adapters(self.recipe.rollout))
        engine.keep_reference(self.objective.needs("reference_logprobs"))
        self.critic = slots.make_critic(self.recipe, engine, before_step)
        if self.recipe.cluster.ranks == 1:
            return Learner(engine, self.objective, self.settings, before_step, self.critic)
        from saltus.train.cluster.trainers import Leader  # Only this needs FSDP.

        leader = Leader(engine, self.objective, self.settings, before_step, self.critic)
        leader.begin(self.recipe.objective)
        return leader

    def prepare(
        self, played: list[Episode], update: int, memory: Memory
    ) -> tuple[list[Episode], dict[str, float]]:
        """What to train on, with its signals; and metrics."""
        remembered = self.critic.remembered if self.critic else ()
        try:
            return self._prepare(played, update, memory)
        except BaseException:
            if self.critic:  # A checkpoint may now be saved, and this update done again.
                self.critic.remembered = remembered
            raise

    def _prepare(
        self, played: list[Episode], update: int, memory: Memory
    ) -> tuple[list[Episode], dict[str, float]]:
        metrics: dict[str, float] = {}
        means = replace(
            counting(self.signals.means, metrics),
            update=update - self.start,
            progress=(update - self.start - 1) / self.settings.updates,
            memory=memory,
            logged=self.source.logged,
            draw=Random(derive(self.recipe.seed, "select", update)),
        )
        whole = [episode for episode in played if not episode.broken and episode.steps]
        if critic := self.critic:
            metrics |= {f"critic_{name}": value for name, value in critic.study(whole, means).items()}
            means = replace(means, critic=critic.judge, remembered=critic.remembered)
        if self.recipe.select:
            played = self._select(whole, means)
            metrics["selected"] = len(played)
            why = f"updates in which the selection {self.recipe.select['name']} finds nothing to train on"
            means.dropped.note("updates", not played, why)
        episodes, signalled = replace(self.signals, means=means)(played)
        return episodes, signalled | metrics | means.dropped.take()

    @cached_property
    def _selection(self) -> Part:
        return slots.SELECT.bind(self.recipe.select)

    def _select(self, episodes: list[Episode], means: Means) -> list[Episode]:
        name = self.recipe.select["name"]
        try:
            selected = self._selection(episodes, means)
        except (SaltusError, MemoryError):
            raise
        except Exception as error:
            raise SaltusError(f"the selection {name} raised {locate(error)}") from error
        if not isinstance(selected, list) or not all(isinstance(own, Episode) for own in selected):
            raise SaltusError(f"the selection {name} must return a list of episodes")
        return selected


def make_source(
    recipe: Recipe, arena: AnyArena, tasks: Tasks, folder: Path | None, ledger: Ledger, name: str = MAIN
) -> Source:
    arena = replace(arena, settings=recipe.rollout)
    actor = LocalSpeaker(arena.engine) if isinstance(arena, Arena) else arena.speaker
    supplies = Supplies(
        arena,
        order_of(arena.make_env, tasks.splits["train"], derive(recipe.seed, name)),
        tasks,
        make_writer(recipe, actor, ledger),
        recipe.agent.get("instruction", ""),
        folder / "collected" / f"{name}.jsonl" if folder else None,
        recipe.credit.get("keys", ()),
        recipe.credit["method"] == "uniform" and not recipe.select,
    )
    if not isinstance(source := slots.SOURCE.bind(recipe.source)(supplies), Source):
        raise SaltusError(f"the source {recipe.source['name']} must be a subclass of saltus.train.Source")
    if source.writes and folder:
        check_writer(recipe)
    return source


def make_stages(recipe: Recipe, arena: Arena, tasks: Tasks, folder: Path, cluster: Cluster) -> list[Stage]:
    stages: list[Stage] = []
    ledger = ledger_in(folder, recipe)  # One for all stages, since they share its file and the budget.
    for name, own in recipe.staged().items():
        signals = make_signals(own, replace(arena, settings=own.rollout), tasks.splits["train"], own.signals)
        source, estimator = (
            make_source(own, arena, tasks, folder, ledger, name),
            slots.make_estimator(own.credit),
        )
        start = stages[-1].end if stages else recipe.warmup.updates
        source = cluster.ahead(source, start + own.train.updates)
        stages.append(
            Stage(name, own, source, signals, estimator, slots.make_objective(own.objective), start)
        )
    return [_warmup(recipe, arena, stages[-1].source), *stages] if recipe.warmup.updates else stages


def make_signals(recipe: Recipe, arena: Arena, tasks: list[Task], tables: Mapping[str, Any]) -> Signals:
    means = Means(arena, Judge(recipe.judge, arena.engine), {task.id: task for task in tasks})
    return Signals(slots.bind_signals(tables), means)


def _warmup(recipe: Recipe, arena: Arena, main: Source) -> Stage:
    warmup, tasks = recipe.warmup, main.supplies.tasks.splits["train"]
    kind = slots.SOURCE.bind(recipe.source) if main.warms_up and warmup.teacher in TEACHERS else Source
    if warmup.teacher in TEACHERS:
        arena = replace(arena, teacher=TEACHERS[warmup.teacher])
    else:
        stored = read_stored(Path(warmup.teacher), None)
        main.supplies.tasks.refuse_held_out(stored, "warmup.teacher")
        stored = imitable(stored, warmup.failures)
        tasks = [Task(episode.task_id, {"index": index}) for index, episode in enumerate(stored)]
        arena = replace(replaying(arena, stored, thoughts=False), teacher=TEACHERS["expert"])
    order = order_of(arena.make_env, tasks, derive(recipe.seed, "warmup"))
    singly = warming_up(arena.settings).model_copy(update={"tasks": warmup.episodes, "group_size": 1})
    source = kind(replace(main.supplies, arena=replace(arena, settings=singly), order=order))
    rate = warmup.learning_rate or recipe.train.learning_rate
    plain = {
        "updates": warmup.updates,
        "learning_rate": rate,
        "schedule": "constant",
        "epochs": 1,
        "minibatches": 1,
    }
    imitation = ObjectiveSettings.model_validate({"invalid_penalty": 0, "imitation": {"weight": 1.0}})
    tables = {"train": recipe.train.model_copy(update=plain), "objective": imitation}
    own = recipe.model_copy(
        update=tables | {"select": {}, "critic": {}, "rollout": warming_up(recipe.rollout)}
    )
    credit, objective = slots.make_estimator({"method": "uniform"}), slots.make_objective(imitation)
    return Stage("warmup", own, source, make_signals(recipe, arena, [], {}), credit, objective)
