"""ScienceWorld's thirty kinds of experiment. Its simulator has global state, so a JVM plays one at a time."""

from collections.abc import Sequence
from functools import cache
from typing import Any, Literal

from saltus.envs.adapters import jvm
from saltus.envs.adapters.games import FOLDS, at_least_one, command_in, next_on
from saltus.envs.common import key_of
from saltus.envs.contract import Observation, Outcome, Split
from saltus.errors import SaltusError, unknown
from saltus.extras import require
from saltus.records import Task

Simplification = Literal[
    "easy", "noElectricalAction", "openContainers", "openDoors", "selfWateringFlowerPots", "teleportAction"
]
NOT_UNDERSTOOD = ("No known action", "Unknown action")


class ScienceWorld:
    """An episode's rewards add up to its final score, from 0 to 1. A failed task scores 0.

    `kinds` are the package's task names, by default all. `list_choices` is slow: there are hundreds.
    """

    own_process = True
    concurrency = 4
    imports = ("scienceworld",)
    idle_action = "wait1"

    def __init__(
        self,
        kinds: Sequence[str] = (),
        simplifications: Sequence[Simplification] = (),
        max_steps: int = 50,
        list_choices: bool = False,
    ) -> None:
        require("scienceworld", "scienceworld")
        from scienceworld import __version__, constants

        at_least_one(max_steps=max_steps)
        known = list(constants.ID2TASK.values())
        for kind in kinds or known:
            if kind not in known:
                raise unknown("ScienceWorld task", kind, known)
            if "noElectricalAction" in simplifications and ("power-component" in kind or "conductiv" in kind):
                raise SaltusError(f"{kind} cannot be won with noElectricalAction; leave one of them out")
        self.version, self.kinds, self.simplifications = __version__, kinds or known, simplifications
        self.max_steps, self.list_choices = max_steps, list_choices
        self.server = _server(jvm.gateway(constants.JAR_PATH))

    def tasks(self, split: Split) -> list[Task]:
        return [
            Task(f"{kind}-{variation}", {"kind": kind, "variation": variation})
            for kind in self.kinds
            for variation in _variations(self.server, kind)[split]
        ]

    def reset(self, task: Task, seed: int) -> Observation:
        self.task, self.score = task, 0.0
        self.played: list[str] = []
        self.gold: list[str] | None = None
        text = self._load(gold=False)
        forms = ", ".join(jvm.strings(self.server.getPossibleActions()))
        self.instructions = f"{self.server.getTaskDescription()}\nCommands: {forms}."
        return self._look(text)

    def details(self) -> dict[str, Any]:
        return {"type": self.task.data["kind"]}

    def step(self, action: str) -> Outcome:
        self.played.append(command_in(action))
        text, score = self.server.step(self.played[-1]), self.server.getScore()
        before, self.score = self.score, max(score, 0.0)  # A failure is reported as a score of -1.
        done = score < 0 or self.server.getCompleted()
        return Outcome(
            self._look(text),
            self.score - before,
            terminated=done,
            truncated=not done and len(self.played) >= self.max_steps,
            success=done and score >= 1,
            valid=not text.startswith(NOT_UNDERSTOOD),
        )

    def expert(self) -> str:
        """Follow the gold path. It slows a load, so only the first request reloads with it and replays."""
        if self.gold is None:
            self._load(gold=True)
            self.gold = jvm.strings(self.server.getGoldActionSequence())
            for command in self.played:
                self.server.step(command)
        return next_on(self.gold, self.played)

    def _load(self, gold: bool) -> str:
        data = self.task.data
        self.server.load(data["kind"], data["variation"], ",".join(self.simplifications), gold)
        return self.server.step("look around")

    def _look(self, text: str) -> Observation:
        choices = None
        if self.list_choices:
            choices = sorted(set(jvm.strings(self.server.getValidActionObjectCombinations())))
        room, carried = self.server.freeActionLook(), self.server.freeActionInventory()
        question = text if text.startswith("Ambiguous request") else None
        return Observation(text.strip(), choices, key_of(room, carried, self.score, question))


@cache
def _server(gateway: Any) -> Any:
    return gateway.jvm.scienceworld.runtime.pythonapi.PythonInterface()


@cache
def _variations(server: Any, kind: str) -> dict[str, list[int]]:
    server.load(kind, 0, "", False)
    listings = {split: getattr(server, f"getVariations{fold.title()}") for split, fold in FOLDS.items()}
    return {split: jvm.numbers(listing()) for split, listing in listings.items()}
