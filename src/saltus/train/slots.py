"""The agent, source, estimator, signals and loss terms that a recipe names."""

import inspect
from collections.abc import Callable, Iterable, Mapping
from typing import Any, get_type_hints

from saltus import credit, evolve, objectives, parts, rollout, selection, signals
from saltus.engine import Engine
from saltus.errors import SaltusError, unknown
from saltus.objectives.objective import Objective, Term
from saltus.parts import Part
from saltus.rollout.coaching import Coached
from saltus.seeds import derive
from saltus.train import critics, sources
from saltus.train.critics.base import CriticSettings, Workshop
from saltus.train.environments import ENV
from saltus.train.settings import ObjectiveSettings, Recipe
from saltus.train.slot import Folders, Slot

AGENTS: dict[str, Part | str] = {**rollout.BUILT_IN, "relay": "saltus.serve.outside:relay"}


class AgentSlot(Slot):
    def resolve(self, table: Mapping[str, Any], folders: Folders | None = None) -> dict[str, Any]:
        parts.check(table.get("instruction", ""), str, "agent.instruction")
        return super().resolve(table, folders)

    def bind(self, table: Mapping[str, Any]) -> Part:
        return Coached(super().bind(table), table.get("instruction", ""))


AGENT = AgentSlot("agent", "agent", AGENTS, lambda part: 2, default="chat", beside=("instruction",))
SOURCE = Slot("source", "source", sources.BUILT_IN, lambda part: 1, default="rollouts")
EVOLVE = Slot("evolve", "method", evolve.BUILT_IN, lambda part: 1, key="method")
CREDIT = Slot(
    "credit", "method", credit.BUILT_IN, credit.inputs_of, default="gigpo", key="method", beside=("keys",)
)
SELECT = Slot("select", "selection", selection.BUILT_IN, lambda part: 2)
CRITIC = Slot("critic", "critic", critics.BUILT_IN, lambda part: 1, beside=tuple(CriticSettings.model_fields))
SLOTS = (ENV, AGENT, SOURCE, SELECT, CRITIC, CREDIT, EVOLVE)
OPTIONAL = (SELECT, CRITIC, EVOLVE)


def check_agent(agent: Mapping[str, Any]) -> None:
    if not inspect.iscoroutinefunction(AGENT.load(agent)[0]):
        raise SaltusError(f"the agent {agent['name']} must be an `async def` function of (env, model)")


def relaying(agent: Mapping[str, Any]) -> dict[str, Any]:
    """The `[agent]` table for an `outside` environment, whose function does the agent's work."""
    if {"name": "relay", **agent, "instruction": ""} != {"name": "relay", "instruction": ""}:
        raise SaltusError("with the environment outside, env.function is the agent; leave out [agent]")
    return {"name": "relay", **agent}


def make_estimator(table: Mapping[str, Any]) -> credit.Estimator:
    return credit.estimator(**table)


def critic_settings(table: Mapping[str, Any]) -> CriticSettings:
    types = get_type_hints(CriticSettings, include_extras=True)
    return CriticSettings(
        **{k: parts.check(table[k], types[k], f"critic.{k}") for k in CRITIC.beside if k in table}
    )


def make_critic(
    recipe: Recipe, policy: Engine, before_step: Callable[[], None] = lambda: None
) -> critics.Critic | None:
    if not recipe.critic:
        return None
    settings, seed = critic_settings(recipe.critic), derive(recipe.seed, "critic")
    return CRITIC.bind(recipe.critic)(
        Workshop(policy, recipe.model, recipe.train, settings, seed, before_step)
    )


def _signal_slot(name: str) -> Slot:
    return Slot(f"signals.{name}", "signal", signals.BUILT_IN, lambda part: 2, default=name)


def resolve_signals(tables: Mapping[str, Any], needed: Iterable[str]) -> dict[str, Any]:
    """The `[signals.*]` tables with their defaults, and one for each built-in signal that is `needed`."""
    asked = (name.partition(".")[0] for name in needed)
    resolved = {}
    implied: dict[str, Any] = {name: {} for name in asked if name in signals.BUILT_IN}
    for name, table in (implied | dict(tables)).items():
        if not isinstance(table, dict):
            raise SaltusError(f"signals.{name} is a table, as in [signals.{name}]")
        resolved[name] = _signal_slot(name).resolve(table)
    return resolved


def bind_signals(tables: Mapping[str, Any]) -> dict[str, Part]:
    return {name: _signal_slot(name).bind(table) for name, table in tables.items()}


def _term_slot(label: str) -> Slot:
    return Slot(
        f"objective.{label}", "term", objectives.BUILT_IN, lambda part: 1, default=label, beside=("weight",)
    )


def resolve_terms(tables: Mapping[str, Any]) -> dict[str, Any]:
    """The `[objective.*]` tables with their defaults. `clipped` is always one; a weight of 0 turns it off."""
    resolved = {}
    for label, table in {"clipped": {}, **tables}.items():
        if not isinstance(table, dict):
            known = [*ObjectiveSettings.model_fields, *(f"{name}.weight" for name in objectives.BUILT_IN)]
            if label in objectives.BUILT_IN:
                known = [f"{label}.weight"]
            raise unknown("key", f"objective.{label}", [f"objective.{key}" for key in known])
        given = dict(table)
        weight = parts.check(given.pop("weight", 1.0), float, f"objective.{label}.weight")
        resolved[label] = {"weight": weight, **_term_slot(label).resolve(given)}
    return resolved


def make_objective(settings: ObjectiveSettings) -> Objective:
    terms = []
    for label, table in (settings.model_extra or {}).items():
        function, given = _term_slot(label).load(table)
        if weight := given.pop("weight"):
            terms.append(Term(function, weight, parts.settings(function, given, inputs=1)))
    return Objective(terms, settings.aggregation, settings.invalid_penalty, settings.length)
