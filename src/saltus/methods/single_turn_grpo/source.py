"""The episode source of the method `single_turn_grpo`."""

from collections.abc import Sequence
from dataclasses import replace
from random import Random

from saltus.credit.steps import succeeded
from saltus.declarations import declare
from saltus.envs.log import CONTEXT
from saltus.errors import SaltusError
from saltus.records import Episode, Task
from saltus.rollout import Attempt
from saltus.rollout.attempts import Fork, branch
from saltus.rollout.played import decided
from saltus.rollout.rendering import replaying
from saltus.rollout.teachers import TEACHERS
from saltus.seeds import derive
from saltus.toolcalls import read_calls
from saltus.train.sources.base import NO_REPLAY, Memory
from saltus.train.sources.stored import READS_LOGS, UNFIT, Stored, stored_needs, stored_prevents


@declare(
    needs=lambda settings: [*stored_needs(settings), "repeatable", "demonstrations"],
    gives=[READS_LOGS, "rewards", "outcomes", "successes"],
    prevents=lambda settings: [*stored_prevents(settings), *NO_REPLAY, "resampling"],
)
class OneStep(Stored):
    """Each group is at one turn of a stored episode that did not fail. Doing what was done pays 1."""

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
