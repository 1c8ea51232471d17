"""The episode source of the method `dtac`."""

import math
from collections import Counter
from dataclasses import dataclass, replace
from random import Random
from statistics import fmean
from typing import Literal, get_args

from pydantic import PositiveFloat, PositiveInt

from saltus.credit import Assignment
from saltus.credit.contract import Fraction
from saltus.credit.steps import succeeded
from saltus.declarations import declare
from saltus.errors import SaltusError
from saltus.methods.replay_arpo.selection import MAY_REPLAY
from saltus.methods.replay_arpo.source import BUFFERS, _first_tasks, _replay_metrics
from saltus.recipe.schema import Recipe
from saltus.records import Episode, Task
from saltus.rollout.played import in_groups, noted
from saltus.seeds import derive
from saltus.train.sources.base import Memory, Metrics, Source, draw, grouped

Kind = Literal["learnable", "hard", "infeasible"]


def _check(recipe: Recipe) -> None:
    hard, infeasible = (float(recipe.source[key]) for key in ("hard_share", "infeasible_share"))
    if hard + infeasible > 1:
        raise SaltusError("source.hard_share and source.infeasible_share come to more than 1")
    if hard and recipe.select.get("name") != "past_successes":
        raise SaltusError('dtac replays by select.name = "past_successes"; or set source.hard_share = 0')


@declare(check=_check)
@dataclass
class Dtac(Source):
    """DTAC: mostly tasks that are passed about half the time, with a share of hard and of infeasible ones.

    A task is hard if its pass rate is below `hard` and a success at it has been kept. It is infeasible if its
    data has `infeasible = true`.
    """

    tasks: PositiveInt = 256
    decay: Fraction = 0.8
    floor: PositiveFloat = 0.01
    hard: Fraction = 0.25
    hard_share: Fraction = 0.2
    infeasible_share: Fraction = 0.05

    def __post_init__(self) -> None:
        pool, every = _first_tasks(self.supplies, self.tasks).values(), self.supplies.tasks.splits["train"]
        self.feasible = [task for task in pool if not task.data.get("infeasible")]
        self.infeasible = [task for task in every if task.data.get("infeasible")]
        self._drawn = Counter[Kind]()
        if not self.feasible:
            raise SaltusError(f"all {len(pool)} tasks that dtac drew are infeasible; raise source.tasks")

    def choose(self, places: range, memory: Memory) -> list[tuple[Task, Kind]]:
        """A task for each place. A quota that finds no task goes to the learnable ones."""

        def quota(share: float) -> int:
            """Counted over the run, so that a share too small for one batch still gets its turn."""
            return math.floor(share * places.stop + 1e-9) - math.floor(share * places.start + 1e-9)

        dice = Random(derive(self.supplies.order.seed, "dtac", places.start))
        rates = [memory.get("pass_rates", {}).get(task.id, 0.5) for task in self.feasible]
        kept = memory.get(BUFFERS, {})
        hard = [t for t, rate in zip(self.feasible, rates, strict=True) if rate < self.hard and t.id in kept]
        drawn: dict[Kind, list[Task]] = {
            "hard": dice.sample(hard, min(len(hard), quota(self.hard_share))),
            "infeasible": self.infeasible and dice.choices(self.infeasible, k=quota(self.infeasible_share)),
            "learnable": dice.choices(
                self.feasible, [p * (1 - p) + self.floor for p in rates], k=len(places)
            ),
        }
        return [(task, kind) for kind, tasks in drawn.items() for task in tasks][: len(places)]

    def next_batch(self, update: int, memory: Memory) -> list[Episode]:
        arena, size = self.supplies.arena, self.supplies.arena.settings.group_size
        places = draw(memory, arena.settings.tasks)
        chosen = self.choose(places, memory)
        attempts = grouped(self.supplies.order, places, size, update)
        played = arena.play([replace(own, task=chosen[at // size][0]) for at, own in enumerate(attempts)])
        # Now, before a replayed success can pass for a fresh one.
        rates = memory.setdefault("pass_rates", {})
        for group in in_groups([episode for episode in played if not episode.broken]):
            task, passed = group[0].task_id, fmean(bool(succeeded(episode)) for episode in group)
            rates[task] = self.decay * rates.get(task, 0.5) + (1 - self.decay) * passed
        self._drawn = Counter(kind for _, kind in chosen)
        return [noted(own, {MAY_REPLAY: chosen[at // size][1] == "hard"}) for at, own in enumerate(played)]

    def observe(self, update: int, episodes: list[Episode], credit: Assignment, memory: Memory) -> Metrics:
        drawn = {f"{kind}_tasks": self._drawn[kind] for kind in get_args(Kind)}
        return {**drawn, **_replay_metrics(episodes, memory)}
