"""The ALFWorld environment."""

import os
from collections.abc import Mapping
from functools import lru_cache
from pathlib import Path
from typing import Any, Literal

from saltus.envs.adapters.alfworld.notes import GOAL, Notes
from saltus.envs.adapters.alfworld.simulator import Simulator
from saltus.envs.adapters.alfworld.stock import StockEngine
from saltus.envs.adapters.alfworld.tasks import Games, type_of
from saltus.envs.adapters.alfworld.teacher import Prior, next_command
from saltus.envs.adapters.games import at_least_one
from saltus.envs.common import key_of
from saltus.envs.contract import Observation, Outcome, Split
from saltus.errors import SaltusError
from saltus.extras import require
from saltus.records import Task
from saltus.seeds import derive

PRIOR_GAMES = 500
"""The most training games from which the teacher's prior is counted."""


class ALFWorld:
    """ALFWorld's tasks. `root` is by default `$ALFWORLD_DATA`, or else where ALFWorld downloads to."""

    version = "1"
    instant = True
    imports = ("textworld",)

    def __init__(
        self,
        root: Path | None = None,
        max_steps: int = 50,
        success_reward: float = 1.0,
        engine: Literal["simulator", "stock"] = "simulator",
        notes: bool = False,
        expert: Literal["teacher", "planner"] = "teacher",
        validation_share: float = 0.0,
        extra_tasks: int = 0,
        train_max_steps: int | None = None,
        teacher_temperature: float = 0.0,
        discount: float = 1.0,
    ) -> None:
        at_least_one(max_steps=max_steps, train_max_steps=train_max_steps)
        if not 0 <= validation_share < 1:
            raise SaltusError(f"env.validation_share must be at least 0 and below 1, not {validation_share}")
        if extra_tasks < 0:
            raise SaltusError(f"env.extra_tasks must be at least 0, not {extra_tasks}")
        if not 0 <= teacher_temperature <= 10:
            raise SaltusError(f"env.teacher_temperature must be from 0 to 10, not {teacher_temperature}")
        if not 0 < discount <= 1:
            raise SaltusError(f"env.discount must be above 0 and at most 1, not {discount}")
        if expert == "planner" and engine != "stock":
            raise SaltusError("env.expert=planner is part of the stock engine; set env.engine=stock")
        if engine == "stock":
            require("alfworld", "alfworld", "textworld", "fast_downward")
        self.root = Path(root or os.environ.get("ALFWORLD_DATA", "~/.cache/alfworld")).expanduser()
        self.games, self.extra_tasks = Games.under(self.root, validation_share), extra_tasks
        self.max_steps, self.train_max_steps = max_steps, min(train_max_steps or max_steps, max_steps)
        self.success_reward, self.shows_notes, self.uses_planner = success_reward, notes, expert == "planner"
        self.teacher_temperature, self.discount = teacher_temperature, discount
        self.engine = StockEngine() if engine == "stock" else Simulator()

    @staticmethod
    def hosting(settings: Mapping[str, Any]) -> dict[str, Any]:
        """Isolate the stock engine, which has global options and takes seconds of CPU for each reset."""
        if settings.get("engine") == "stock":
            return {"own_process": True, "concurrency": 8, "step_timeout": 600.0}
        return {}

    def tasks(self, split: Split) -> list[Task]:
        games = self.games.official(split)
        extra = [] if split == "test" else self.games.extra(games, self.extra_tasks)
        return [Task(task_id) for task_id in games + extra]

    def reset(self, task: Task, seed: int) -> Observation:
        self.task, game = task, self.games.load(task.id)
        try:
            self.view = self.engine.reset(game)
        except SaltusError as error:
            raise SaltusError(f"{self.games.folder / task.id}: {error}") from error
        self.step_limit = self.train_max_steps if self.games.split_of(task.id) == "train" else self.max_steps
        self.seed, self.steps = seed, 0
        self.visited: set[str] = set()
        self.plan: list[str] = []
        self.notes = Notes(self.view.text)
        self.instructions = (
            f"Task: {self.notes.task}"
            if self.shows_notes
            else f"You are in a house, and act with one command at a time. {GOAL}{self.notes.task}"
        )
        return self._observe(self.view.text.partition(GOAL)[0].rpartition("=-")[2])  # Without the banner.

    def details(self) -> dict[str, Any]:
        split: str = self.games.split_of(self.task.id)
        if split == "test":
            split = self.task.id.partition("/")[0].removeprefix("valid_")
        return {"split": split, "type": type_of(self.task.id)}

    def step(self, action: str) -> Outcome:
        self.steps += 1
        command = " ".join(action.lower().split())
        valid = command in self.view.commands
        self.view = self.engine.step(command)
        self.notes.update(command, self.view.text)
        self.plan = self.plan[1:] if self.plan[:1] == [command] else []
        if valid and command.startswith("go to "):
            self.visited.add(command)
        won = bool(self.view.won)
        out_of_steps = not won and self.steps >= self.step_limit
        observation = self._observe(self.view.text)
        reward = won * self.success_reward * self.discount ** (self.steps - 1)
        return Outcome(observation, reward, won, out_of_steps, success=won, valid=valid)

    def expert(self) -> str:
        """Ask the teacher, or the planner, which knows where everything is and never searches."""
        if self.uses_planner and isinstance(self.engine, StockEngine):
            self.plan = self.plan or self.engine.plan()
            return self.plan[0] if self.plan else "look"
        return next_command(
            self.notes, self._choices(), _prior(self.games), self.teacher_temperature, self.seed
        )

    def close(self) -> None:
        self.engine.close()

    def _choices(self) -> list[str]:
        return [command for command in self.view.commands if command != "help"]

    def _observe(self, text: str) -> Observation:
        """Build an observation, whose state key covers the game's state and what the player has found out."""
        facts = sorted(self.engine.facts())
        if not self.shows_notes:
            return Observation(text.strip(), self._choices(), key_of(facts, sorted(self.visited)))
        notes = str(self.notes)
        return Observation(notes, self._choices(), key_of(facts, sorted(self.notes.searched), notes))


@lru_cache(maxsize=8)
def _prior(games: Games) -> Prior:
    return Prior(games.layouts(sorted(games.official("train"), key=derive)[:PRIOR_GAMES]))
