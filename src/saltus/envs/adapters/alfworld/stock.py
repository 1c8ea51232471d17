"""ALFWorld's own engine, TextWorld on the Fast Downward planner, with the simulator's interface."""

import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import lru_cache
from importlib import import_module
from typing import Any

from saltus.envs.adapters.alfworld.simulator import UNSEEN, View

_spare: list[Any] = []  # Each new interpreter loads a copy of the planner's library, and never frees it.


class StockEngine:
    """Plays a game on the `alfworld` extra. The planner keeps its options in globals, so use one thread."""

    def __init__(self) -> None:
        self._env: Any = None

    def reset(self, game: Mapping[str, Any]) -> View:
        """Start a game, given the JSON of its `game.tw-pddl`."""
        self._env = self._env or (_spare.pop() if _spare else _interpreter())
        self._pddl, self._can_plan = (game["pddl_domain"], game["pddl_problem"]), False
        with _translating_once():
            self._env.load(dict(game))
            self._seen = self._env.reset()
        actions = self._env.unwrapped._pddl_state.task.actions
        self._changing = {effect.literal.predicate for action in actions for effect in action.effects}
        return self._view()

    def step(self, command: str) -> View:
        self._seen = self._env.step(command)[0]
        return self._view()

    def facts(self) -> list[str]:
        """The facts that commands can change, sorted."""
        return sorted(
            " ".join((fact.name, *(argument.name for argument in fact.arguments)))
            for fact in self._seen["_facts"]
            if fact.name in self._changing and fact.name != UNSEEN
        )

    def plan(self) -> list[str]:
        """The planner's commands from the present state. It knows where everything is.

        Its search is blind, and on some official games takes many minutes and gigabytes.
        """
        env = self._env.unwrapped
        if not self._can_plan:
            _, task = _translate(import_module("fast_downward").pddl2sas, *self._pddl, optimize=True)
            env.downward_lib.load_sas_replan(task.encode())
            self._can_plan = True
        return env._pddl_state.replan(env._entity_infos)

    def close(self) -> None:
        if self._env:
            _spare.append(self._env)
            self._env = None

    def _view(self) -> View:
        return View(self._seen.feedback, list(self._seen.admissible_commands), bool(self._seen.won))


def _interpreter() -> Any:
    from alfworld.agents.environment.alfred_tw_env import AlfredDemangler
    from textworld import EnvInfos
    from textworld.envs.pddl import PddlEnv

    return AlfredDemangler(PddlEnv(EnvInfos(won=True, admissible_commands=True)))


@lru_cache(maxsize=4)
def _translate(translator: Any, domain: str, problem: str, optimize: bool) -> tuple[Any, str]:
    arguments = sys.argv  # The translator overwrites them.
    try:
        return translator(domain, problem, optimize=optimize)
    finally:
        sys.argv = arguments


@contextmanager
def _translating_once() -> Iterator[None]:
    """TextWorld translates a game for play and for planning, both when it loads and when it resets.

    Here the translation for play is cached, and the other is left to `StockEngine.plan`.
    """
    fast_downward: Any = import_module("fast_downward")
    translator = fast_downward.pddl2sas

    def cached(domain: str, problem: str, verbose: bool = False, optimize: bool = False) -> tuple[Any, str]:
        return (None, "") if optimize else _translate(translator, domain, problem, optimize=False)

    fast_downward.pddl2sas = cached
    try:
        yield
    finally:
        fast_downward.pddl2sas = translator
