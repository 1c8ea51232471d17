"""RTPO: the last turn is trained first."""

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
from saltus.rollout.played import edited, rewarded
from saltus.train.sources.base import Memory, SourceContext, draw, grouped
from saltus.train.sources.branching import Forking


def _check(recipe: Recipe) -> None:
    if recipe.rollout.group_size < 2:
        raise SaltusError("reverse_turns compares siblings, so rollout.group_size must be at least 2")


@declare(check=_check)
class ReverseTurns(Forking):
    """Plays `trunks` episodes a task, which only supply states. Each update then takes one turn, backwards.

    At that turn of each trunk, `rollout.group_size` siblings play on with the present weights. They form a
    group, and only their tokens of that turn carry a loss.
    """

    def __init__(self, supplies: SourceContext, trunks: PositiveInt = 2) -> None:
        super().__init__(supplies)
        self._trunks = trunks

    def next_batch(self, update: int, memory: Memory) -> list[Episode]:
        settings = self.supplies.arena.settings
        if not memory.get("turns_left"):
            played = self.play(
                grouped(self.supplies.order, draw(memory, settings.tasks), self._trunks, update)
            )
            if not (trunks := rewarded(played)):
                return played
            self._spare = len(played)
            memory["trunks"] = json.loads(json.dumps(list(map(encode, trunks))))
            memory["turns_left"] = max(len(trunk.steps) for trunk in trunks)
        turn = memory["turns_left"] = memory["turns_left"] - 1
        tasks = {task.id: task for task in self.supplies.tasks.splits["train"]}
        siblings = [
            replace(branch(tasks[trunk.task_id], Fork(trunk, turn), name), group=f"{trunk.id}/{turn}")
            for trunk in (decode(row, set()) for row in memory["trunks"])
            if turn < len(trunk.steps)
            for name in range(settings.group_size)
        ]
        return [edited(own, Call.without_loss, turn + 1) for own in self.play(siblings)]
