"""TextWorldExpress's games. All live episodes share one JVM, with a game object each."""

import json
import re
import threading
from collections.abc import Sequence
from functools import cache
from typing import Any, Literal

from saltus.envs.adapters import jvm
from saltus.envs.adapters.games import (
    FOLDS,
    at_least_one,
    command_in,
    in_own_process,
    next_on,
    offered,
    without,
)
from saltus.envs.common import key_of
from saltus.envs.contract import Observation, Outcome, Split
from saltus.errors import SaltusError
from saltus.extras import require
from saltus.records import Task

Name = Literal[
    "arithmetic", "coin", "cookingworld", "mapreader", "peckingorder", "simonsays", "sorting", "twc"
]
FILLER = (
    (r"(In (one|another) part of the room you see|There is also|You also see) an? ", ""),
    (r",? that has nothing on it", ""),
    (r" that is closed", " (closed)"),
)

_generating = threading.Lock()  # A generator is shared, and is not known to be safe on several threads.


class TextWorldExpress:
    """The splits are the package's folds. `options` are the game's own, such as `numLocations`.

    `hide` takes commands that start with these words off the choices, and `brief` takes the filler out of
    descriptions. Without `partial_credit` only a win earns reward.
    """

    concurrency = 64
    imports = ("textworld_express",)
    idle_action = "look around"

    def __init__(
        self,
        game: Name = "twc",
        options: dict[str, int] | None = None,
        max_steps: int = 50,
        hide: Sequence[str] = (),
        brief: bool = False,
        partial_credit: bool = True,
    ) -> None:
        require("textworld-express", "textworld_express")
        from textworld_express import __version__, constants

        at_least_one(max_steps=max_steps)
        self.solitary = game == "sorting"  # Its things are globals, which each new game takes from the last.
        if self.solitary and not in_own_process():
            raise SaltusError("games of sorting in one JVM disturb one another; set env.process=true")
        self.version, self.jar, self.game = __version__, constants.JAR_PATH, game
        self.options = ",".join(f"{name}={value}" for name, value in (options or {}).items())
        self.max_steps, self.hide, self.brief, self.partial_credit = max_steps, hide, brief, partial_credit
        self.server = self._interface()

    def tasks(self, split: Split) -> list[Task]:
        fold = FOLDS[split]
        seeds = jvm.numbers(getattr(self.server, f"getSeeds{fold.title()}")())
        return [Task(f"{fold}-{seed}", {"fold": fold, "seed": seed}) for seed in seeds]

    def reset(self, task: Task, seed: int) -> Observation:
        self.task = task
        self.game_state = self._generate(self.server, gold=self.solitary)
        self.instructions: str = self.server.getTaskDescription()
        self.played: list[str] = []
        self.gold = self._gold(self.server) if self.solitary else None
        return self._look(self.game_state["observation"])

    def step(self, action: str) -> Outcome:
        legal = {command_in(command): command for command in self.game_state["validActions"]}
        command, before = command_in(action), self.game_state["score"]
        self.played.append(command)
        if command in legal:
            self.game_state = json.loads(self.server.stepJSON(legal[command]))
        lost = self.game_state["taskfailure"]
        won = not lost and (self.game_state["tasksuccess"] or self.game_state["score"] >= 1)
        return Outcome(
            self._look(self.game_state["observation"] if command in legal else "Unknown action."),
            self.game_state["score"] - before if self.partial_credit else float(won),
            terminated=won or lost,
            truncated=not (won or lost) and len(self.played) >= self.max_steps,
            success=won,
            valid=command in legal,
            signals={"score": self.game_state["score"] - before},
        )

    def expert(self) -> str:
        """Follow the package's gold path."""
        if self.gold is None:
            twin = self._interface()
            self._generate(twin, gold=True)
            self.gold = self._gold(twin)
            jvm.release(twin)
        return next_on(self.gold, self.played)

    def close(self) -> None:
        jvm.release(self.server)

    def _gold(self, server: Any) -> list[str]:
        return without(jvm.strings(server.getGoldActionSequence()), self.hide)

    def _interface(self) -> Any:
        gateway = jvm.gateway(self.jar)
        server = gateway.jvm.textworldexpress.runtime.PythonInterface()
        with _generating:
            getattr(server, "gameGenerator_$eq")(_generator(gateway, self.game, self.options))
        return server

    def _generate(self, server: Any, gold: bool) -> Any:
        with _generating:
            return json.loads(
                server.generateNewGameJSON(self.task.data["seed"], self.task.data["fold"], gold)
            )

    def _look(self, text: str) -> Observation:
        for pattern, short in FILLER if self.brief else ():
            text = re.sub(pattern, short, text)
        state = key_of(self.game_state["look"], self.game_state["inventory"], self.game_state["score"])
        return Observation(text.strip(), offered(self.game_state["validActions"], self.hide), state)


@cache
def _generator(gateway: Any, game: str, options: str) -> Any:
    """Make a game generator once: that reads the game's data, which costs many times more than a reset."""
    server = gateway.jvm.textworldexpress.runtime.PythonInterface()
    if fault := server.load(game, options):
        raise SaltusError(f"env.options: {fault.strip()}")
    return server.gameGenerator()
