"""Sources of episodes that were played before: by another program, a teacher, or the policy as it was."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from random import Random
from typing import Any, Literal

from pydantic import PositiveInt

from saltus import logs
from saltus.credit import Assignment
from saltus.credit.steps import succeeded
from saltus.envs.log import CONTEXT, log_of, read_stored
from saltus.errors import SaltusError
from saltus.logs.splits import is_held_out
from saltus.logs.training import imitable
from saltus.records import Episode, Task, as_text
from saltus.rollout import Arena, Attempt
from saltus.rollout.attempts import Fork, branch
from saltus.rollout.played import decided, in_groups
from saltus.rollout.rendering import rendered, replaying
from saltus.rollout.teachers import TEACHERS
from saltus.seeds import derive
from saltus.signals.stage import Dropped
from saltus.toolcalls import read_calls
from saltus.train.sources.rollouts import Memory, Metrics, Source, draw, grouped
from saltus.train.tasks import TaskOrder

UNFIT = "steps that do not fit in the context; try a shorter agent.history"


@dataclass
class Stored(Source):
    """The episodes of `file`, or of the environment if it is a log.

    With neither, `player` first plays a group for each of `tasks` training tasks, once. Plain imitation
    leaves out what a log marks as failed or invalid, unless `failures` is set.
    """

    reads_logs = True

    file: Path | None = None
    options: dict[str, Any] | None = None
    thoughts: bool = False
    failures: bool = False
    player: Literal["policy", "expert", "random"] = "policy"
    tasks: PositiveInt = 256

    def __post_init__(self) -> None:
        self.log = log_of(self.supplies.arena.make_env)
        self.logged, self.dropped = bool(self.file or self.log), Dropped()

    @property
    def arena(self) -> Arena:
        assert isinstance(self.supplies.arena, Arena)
        return self.supplies.arena

    @cached_property
    def groups(self) -> list[list[Episode]]:
        supplies = self.supplies
        if self.file:
            episodes = self._not_held_out(read_stored(self.file, self.options))
        elif self.log:
            self.thoughts |= self.log.thoughts
            episodes = [
                self.log.episodes[at]
                for task in supplies.tasks.splits["train"]
                for at in task.data["members"]
            ]
        else:
            episodes = self._collected()
        return in_groups(self.usable(episodes))

    def _not_held_out(self, episodes: Sequence[Episode]) -> Sequence[Episode]:
        """Without the rows that say they are held out. What the environment's log holds out is refused."""
        if self.log:
            splits, prompt = self.supplies.tasks.splits, self.log.families.prompt
            held_out = (at for task in splits["test"] + splits["validation"] for at in task.data["members"])
            prompts = {prompt(self.log.episodes[at]) for at in held_out}
            if leaked := next((episode for episode in episodes if prompt(episode) in prompts), None):
                opening = as_text(leaked.steps[0].observation)
                raise SaltusError(
                    f"source.file has the task {opening!r:.60}, which env.file holds out; remove it"
                )
        kept = [episode for episode in episodes if not is_held_out(episode)]
        if not kept:
            raise SaltusError(f"every row of {self.file} says that its split is test or validation")
        self.dropped.note("episodes", len(episodes) - len(kept), "rows whose split is test or validation")
        return kept

    def usable(self, episodes: Sequence[Episode]) -> Sequence[Episode]:
        is_plain = self.logged and self.supplies.imitates_all
        return imitable(episodes, self.failures) if is_plain else episodes

    def _collected(self) -> Sequence[Episode]:
        path = self.supplies.scratch
        assert path
        if not path.exists():
            size = 1 if self.player == "expert" else self.arena.settings.group_size
            arena = replace(self.arena, teacher=TEACHERS.get(self.player))
            played = arena.play(grouped(self.supplies.order, range(self.tasks), size, 0))
            logs.write(path, played)
        episodes = logs.read(path)  # They keep their tokens, and are not shown again.
        kept = [episode for episode in episodes if episode.steps and not episode.broken]
        if not kept:
            raise SaltusError(f"{path} has no episode with a step in it")
        self.dropped.note("episodes", len(episodes) - len(kept), "episodes that broke or have no step")
        return kept

    @cached_property
    def _order(self) -> TaskOrder:
        return TaskOrder([Task("", {"at": at}) for at in range(len(self.groups))], self.supplies.order.seed)

    def draw_groups(self, update: int, memory: Memory) -> list[list[Episode]]:
        """`rollout.tasks` of them, each cut down to `rollout.group_size` at random."""
        settings, found = self.arena.settings, []
        for number, place in enumerate(draw(memory, settings.tasks)):
            group = self.groups[self._order[place].data["at"]]
            if (excess := len(group) - settings.group_size) > 0:
                self.dropped.note(
                    "episodes", excess, "what a group has beyond rollout.group_size, drawn anew each pass"
                )
                group = Random(derive(self._order.seed, place)).sample(group, settings.group_size)
            found.append([replace(own, group=f"{update}.{number}") for own in group])
        return found

    def next_batch(self, update: int, memory: Memory) -> list[Episode]:
        batch = [episode for group in self.draw_groups(update, memory) for episode in group]
        return self.render(self.arena, batch) if self.logged else batch

    def render(self, arena: Arena, episodes: Sequence[Episode]) -> list[Episode]:
        batch = rendered(arena, episodes, self.thoughts)
        self.dropped.note("steps", sum(not step.calls for own in batch for step in own.steps), UNFIT)
        return batch

    def observe(self, update: int, episodes: list[Episode], credit: Assignment, memory: Memory) -> Metrics:
        return self.dropped.take()


class OneStep(Stored):
    """Each group is at one turn of a stored episode that did not fail. Doing what was done pays 1."""

    replayable = False
    forks = True

    def usable(self, episodes: Sequence[Episode]) -> Sequence[Episode]:
        if not (good := [episode for episode in episodes if succeeded(episode) is not False]):
            raise SaltusError("one_step has no episode that succeeded; give it an expert's episodes")
        return good

    def next_batch(self, update: int, memory: Memory) -> list[Episode]:
        choose, arena = Random(derive(self._order.seed, "turns", update)), self.arena
        experts = stored = [choose.choice(group) for group in self.draw_groups(update, memory)]
        by_id = {task.id: task for task in self.supplies.tasks.splits["train"]}
        tasks = [
            Task(e.task_id, {"index": at}) if self.logged else by_id[e.task_id]
            for at, e in enumerate(experts)
        ]
        if self.logged:
            arena = replaying(arena, experts, False)
            attempts = [
                Attempt(task, 0, own.group or "", own.group) for task, own in zip(tasks, experts, strict=True)
            ]
            experts = replace(arena, teacher=TEACHERS["expert"]).play(attempts)
        forks = []
        for task, expert, own in zip(tasks, experts, stored, strict=True):
            self.dropped.note("steps", len(own.steps) - len(expert.steps), UNFIT)
            turns = range(own.metadata.get(CONTEXT, 0), len(expert.steps))
            if decisions := [at for at in turns if decided(expert.steps[at])]:
                forks.append((task, Fork(expert, choose.choice(decisions), turns=1)))
        if not forks:
            raise SaltusError("one_step drew no turn that has a decision and fits in the context")
        size = arena.settings.group_size
        tried = arena.play([branch(task, fork, f"{update}.{n}") for task, fork in forks for n in range(size)])
        return [_graded(own, forks[at // size][1]) for at, own in enumerate(tried)]


def _graded(episode: Episode, fork: Fork) -> Episode:
    if episode.broken or len(episode.steps) <= fork.step:
        return replace(episode, steps=())
    step, wanted = episode.steps[fork.step], fork.parent.steps[fork.step].action
    right = _meaning(step.action) == _meaning(wanted)
    return replace(episode, steps=(replace(step, reward=float(right)),), success=right, ending="finished")


def _meaning(action: str) -> object:
    return read_calls(action) or " ".join(action.lower().split())
