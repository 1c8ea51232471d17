"""RTPO's source: the last turn is trained first."""

import json
from dataclasses import replace

from pydantic import PositiveInt

from saltus.declarations import declare
from saltus.errors import SaltusError
from saltus.logs.decoding import decode
from saltus.logs.encoding import encode
from saltus.recipe.schema import Recipe
from saltus.records import Call, Episode
from saltus.rollout.attempts import Fork, branch
from saltus.rollout.played import map_calls, rewarded
from saltus.train.sources.base import Memory, SourceContext, next_positions, plan_groups
from saltus.train.sources.branching import ForkingSource


def _check(recipe: Recipe) -> None:
    if recipe.rollout.group_size < 2:
        raise SaltusError("reverse_turns compares siblings, so rollout.group_size must be at least 2")


@declare(check=_check)
class ReverseTurns(ForkingSource):
    """Plays `trunks` episodes a task, which only supply states. Each update then trains one turn, backwards.

    At that turn of each trunk, `rollout.group_size` siblings play on with the current weights. They form a
    group, and their tokens of all other turns are masked.
    """

    def __init__(self, supplies: SourceContext, trunks: PositiveInt = 2) -> None:
        super().__init__(supplies)
        self._trunks = trunks

    def next_batch(self, update: int, memory: Memory) -> list[Episode]:
        settings = self.supplies.arena.settings
        if not memory.get("turns_left"):
            positions = next_positions(memory, settings.tasks)
            episodes = self.play(plan_groups(self.supplies.order, positions, self._trunks, update))
            trunks = rewarded(episodes)
            if not trunks:
                return episodes
            self.discarded = len(episodes)
            memory["trunks"] = json.loads(json.dumps(list(map(encode, trunks))))
            memory["turns_left"] = max(len(trunk.steps) for trunk in trunks)
        memory["turns_left"] -= 1
        turn = memory["turns_left"]
        tasks = {task.id: task for task in self.supplies.tasks.splits["train"]}
        siblings = [
            replace(branch(tasks[trunk.task_id], Fork(trunk, turn), name), group=f"{trunk.id}/{turn}")
            for trunk in (decode(row, set()) for row in memory["trunks"])
            if turn < len(trunk.steps)
            for name in range(settings.group_size)
        ]
        return [map_calls(episode, Call.without_loss, turn + 1) for episode in self.play(siblings)]
