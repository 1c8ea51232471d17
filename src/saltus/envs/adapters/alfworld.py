"""ALFWorld's text games, as `alfworld-download` lays them out."""

import json
import os
from pathlib import Path
from typing import Any

from saltus.envs.adapters.games import at_least_one
from saltus.envs.common import key_of
from saltus.envs.contract import Observation, Outcome, Split
from saltus.errors import SaltusError
from saltus.extras import require
from saltus.records import Task

FOLDERS: dict[Split, tuple[str, ...]] = {
    "train": ("train",),
    "validation": (),  # What ALFWorld calls validation is what papers report.
    "test": ("valid_seen", "valid_unseen"),
}
TYPES = {
    "pick_and_place_simple": "pick",
    "look_at_obj_in_light": "look",
    "pick_clean_then_place_in_recep": "clean",
    "pick_heat_then_place_in_recep": "heat",
    "pick_cool_then_place_in_recep": "cool",
    "pick_two_obj_and_place": "pick2",
}
GOAL = "Your task is to: "

_spare: list[Any] = []  # Each new interpreter loads a copy of the planner's library, and never frees it.


class ALFWorld:
    """Household tasks. `root` is by default `$ALFWORLD_DATA`, or else where ALFWorld downloads to."""

    version = "1"
    own_process = True  # The planner keeps its options in globals, and overwrites `sys.argv`.
    imports = ("textworld",)

    def __init__(self, root: Path | None = None, max_steps: int = 50, success_reward: float = 1.0) -> None:
        require("alfworld", "alfworld", "textworld", "fast_downward")
        at_least_one(max_steps=max_steps)
        self.root = root or Path(os.environ.get("ALFWORLD_DATA", "~/.cache/alfworld")).expanduser()
        self.games, self.max_steps, self.success_reward = self.root / "json_2.1.1", max_steps, success_reward
        self.game: Any = None

    def tasks(self, split: Split) -> list[Task]:
        tasks = []
        for folder in FOLDERS[split]:
            if not (files := sorted(filter(_playable, (self.games / folder).glob("*/*/game.tw-pddl")))):
                raise SaltusError(
                    f"{self.games / folder} has no games; run alfworld-download --data-dir {self.root}"
                )
            tasks += [Task(file.parent.relative_to(self.games).as_posix()) for file in files]
        return tasks

    def reset(self, task: Task, seed: int) -> Observation:
        self.task, self.game = task, self.game or (_spare.pop() if _spare else _interpreter())
        self.game.load(json.loads((self.games / task.id / "game.tw-pddl").read_bytes()))
        self.seen, self.steps = self.game.reset(), 0
        self.visited: set[str] = set()
        self.plan: list[str] = []
        view, _, goal = self.seen.feedback.partition(GOAL)
        self.instructions = f"You are in a house, and act with one command at a time. {GOAL}{goal.strip()}"
        return self._look(view.rpartition("=-")[2])  # Without the banner.

    def details(self) -> dict[str, Any]:
        folder, goal, _ = self.task.id.split("/")
        return {"split": folder.removeprefix("valid_"), "type": TYPES[goal.partition("-")[0]]}

    def step(self, action: str) -> Outcome:
        self.steps += 1
        command = " ".join(action.lower().split())
        valid = command in self.seen.admissible_commands
        self.seen = self.game.step(command)[0]
        self.plan = self.plan[1:] if self.plan[:1] == [command] else []
        if valid and command.startswith("go to "):
            self.visited.add(command)
        won = bool(self.seen.won)
        out_of_steps = not won and self.steps >= self.max_steps
        seen = self._look(self.seen.feedback)
        return Outcome(seen, self.success_reward * won, won, out_of_steps, success=won, valid=valid)

    def expert(self) -> str:
        """The planner's next move. It knows where everything is, so it never searches."""
        if not self.plan:  # Planning is slow, so it is switched on for one step that does nothing.
            self.game.request_infos.policy_commands = True
            try:
                self.plan = self.game.step("")[0].policy_commands
            finally:
                self.game.request_infos.policy_commands = False
        return self.plan[0] if self.plan else "look"

    def close(self) -> None:
        if self.game:
            _spare.append(self.game)
            self.game = None

    def _look(self, text: str) -> Observation:
        # `checked` only notes that a command such as `look` was once given.
        facts = [str(f) for f in self.seen.facts if not f.name.startswith(("checked", "not_", "new-axiom"))]
        choices = [command for command in self.seen.admissible_commands if command != "help"]
        return Observation(text.strip(), choices, key_of(sorted(facts), sorted(self.visited)))


def _playable(file: Path) -> bool:
    """The games that ALFWorld's own loader keeps. A folder's name starts with its task's type."""
    goal = file.parents[1].name
    if goal.partition("-")[0] not in TYPES or "Sliced" in goal:
        return False
    try:
        return bool(json.loads(file.read_bytes()).get("solvable"))
    except ValueError:
        raise SaltusError(
            f"{file} is damaged; run alfworld-download --force --data-dir {file.parents[4]}"
        ) from None


def _interpreter() -> Any:
    from alfworld.agents.environment.alfred_tw_env import AlfredDemangler
    from textworld import EnvInfos
    from textworld.envs.pddl import PddlEnv

    return AlfredDemangler(PddlEnv(EnvInfos(won=True, admissible_commands=True, facts=True)))
