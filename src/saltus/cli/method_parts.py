"""The parts that a method uses and what they need, read from signatures and declarations.

Parts are imported but not bound, so this also describes a method that waits for a setting of the user's.
"""

import inspect
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from saltus import parts, registry
from saltus.credit.contract import provenance_of
from saltus.declarations import declaration_of, names_in
from saltus.errors import unknown
from saltus.objectives.tokens import SIGNAL
from saltus.recipe import kinds
from saltus.recipe.checks import GIVEN, PROVIDED
from saltus.recipe.layers import laid_over, read_method
from saltus.report.catalogue import Row, Tables, method_tables

REQUIRED = inspect.Parameter.empty
"""Stands for the default of a setting that has none."""
BY_TABLE = {
    "critic": "a critic, which trains beside the policy",
    "agent": "its own agent",
    "roles": "several roles",
    "stages": "several stages of training",
    "forks": "episodes that branch",
    "signals": "signals, which are computed for each step after the rollouts",
}
"""The needs that follow from a method's tables and kinds of part. All others are declared."""
_BINDERS = {
    binder.kind: binder
    for binder in (
        *(kinds.BoundAgent, kinds.BoundSource, kinds.BoundForks, kinds.BoundSelection, kinds.BoundCritic),
        *(kinds.BoundSignal, kinds.BoundEstimator, kinds.BoundTerm, kinds.BoundSearch),
    )
}
_TRAINING_DEFAULTS: Tables = {"source": {}, "credit": {}, "objective": {"clipped": {}}}


@dataclass(frozen=True)
class PartUse:
    """One part, as a method uses it."""

    table: str
    """The dotted key of its table in a recipe."""
    kind: str
    name: str
    function: parts.Part
    defaults: dict[str, Any]
    settings: dict[str, Any]
    """The defaults, with the method's values over them. None stands for one that the user must give."""

    @property
    def needs(self) -> set[str]:
        needs = set(names_in(declaration_of(self.function).needs, self.settings))
        if self.kind == "credit":
            provenance = provenance_of(self.function)
            signals = [*provenance.signals, *filter(None, map(self.settings.get, provenance.signal_settings))]
            needs |= {SIGNAL + signal for signal in signals}
            if provenance.needs_reward:
                needs |= {"rewards"} if "value" in signals else {"rewards", "groups"}
        return needs


def tables_of(name: str) -> Tables:
    """The settings that `method = name` brings; for a method outside `saltus train`, those of its file."""
    entry = registry.entries()[name]
    tables = read_method(entry.path, {}) if entry.command == "train" else method_tables(name)
    return _pruned({key: value for key, value in tables.items() if key != "about"})


def _pruned(tables: Tables) -> Tables:
    """The tables without the keys that only ask for a default."""
    kept = {key: _pruned(v) if isinstance(v, dict) else v for key, v in tables.items() if v is not None}
    return {key: value for key, value in kept.items() if value != {} or tables[key] == {}}


def parts_of(name: str) -> list[PartUse]:
    """Every part of a method, stage by stage. A method outside `train` and `evolve` has none."""
    if registry.entries()[name].command != "train":
        return []
    tables, uses = tables_of(name), []
    for stage, written in tables.get("stages", {}).items():
        inherited = tables_of(written["method"]) if written.get("method") in registry.entries() else {}
        uses += _parts_of_stage(laid_over(inherited, written), f"stages.{stage}.")
    return uses + _parts_of_stage(tables, "")


def _parts_of_stage(tables: Tables, prefix: str) -> list[PartUse]:
    if "evolve" not in tables and tables.get("train", {}).get("updates") != 0:
        tables = parts.overlaid(_TRAINING_DEFAULTS, tables)
    uses: list[PartUse] = []
    for kind in filter(tables.__contains__, _BINDERS):
        if kind not in ("signals", "objective"):
            uses += _uses(kind, prefix + kind, tables[kind])
            continue
        for label, table in tables[kind].items():
            if isinstance(table, dict) and table.get("weight") != 0:
                uses += _uses(kind, f"{prefix}{kind}.{label}", {"name": label, **table})
    read = {need.split(".")[1] for use in uses for need in use.needs if need.startswith(SIGNAL)}
    for signal in sorted(read & registry.provided("signals").keys() - tables.get("signals", {}).keys()):
        uses += _uses("signals", f"{prefix}signals.{signal}", {"name": signal})
    return uses


def _uses(kind: str, place: str, table: Mapping[str, Any]) -> Iterator[PartUse]:
    """The part that a table names, and then any in a setting that is named for a kind, as `forks` is."""
    binder = _BINDERS[kind]
    name = table.get(binder.name_key, binder.default)
    function = registry.load(kind, name)
    defaults = {key: p.default for key, p in parts.parameters(function, binder.inputs_of(function)).items()}
    settings = {key: table.get(key, None if value is REQUIRED else value) for key, value in defaults.items()}
    yield PartUse(place, kind, name, function, defaults, settings)
    for inner in defaults.keys() & _BINDERS.keys():
        if isinstance(settings[inner], dict | None) and _BINDERS[inner].default:
            yield from _uses(inner, f"{place}.{inner}", settings[inner] or {})


def needs_of(name: str) -> dict[str, str]:
    """What a method needs, by the word that `--needs` takes, each with a description."""
    uses, tables = parts_of(name), tables_of(name)
    words = {use.kind for use in uses if use.name != kinds.BoundAgent.default} | tables.keys()
    words = (words | tables.get("rollout", {}).keys()) & BY_TABLE.keys()
    # A teacher is the environment's expert, playing in the policy's place.
    words |= {
        "expert" if need == "teacher" else need for use in uses for need in use.needs if "." not in need
    }
    if registry.entries()[name].command == "train" and not any(use.kind == "source" for use in uses):
        words.add("environment")
    descriptions = {word: (PROVIDED | GIVEN | BY_TABLE).get(word, word) for word in sorted(words)}
    return {word: description for word, description in descriptions.items() if description}


def filtered(catalogue: Sequence[Row], needs: Collection[str], without: Collection[str]) -> list[Row]:
    """The methods that need all of `needs` and none of `without`."""
    by_method = {name: needs_of(name) for name, entry in registry.entries().items() if entry.is_method}
    known = {*BY_TABLE, *GIVEN}.union(*by_method.values())
    for word in (*needs, *without):
        if word not in known:
            raise unknown("need", word, known)
    return [
        row
        for row in catalogue
        if row.name in by_method
        and by_method[row.name].keys() >= set(needs)
        and by_method[row.name].keys().isdisjoint(without)
    ]
