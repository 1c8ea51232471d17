"""Which estimators the page can switch between, and what each gives the episodes."""

import inspect
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from saltus import parts, registry
from saltus.credit import Credit, Estimator, estimator, inputs_of
from saltus.credit.calling import label
from saltus.credit.keys import KEYS
from saltus.errors import SaltusError
from saltus.records import Episode
from saltus.report.viewer.runs import Run

DEFAULT = ("salt", "gigpo", "bellman", "grpo")

# Any other text in a recipe's settings could name a file, a module or a model.
_WORDS = {"pool", "level", "inner_reward", "backup", "worker", "score", "process", "token_reward"}
"""Settings that are a choice, a role or a signal, and are only ever compared."""
_PARTS = {"base": registry.provided("credit"), "keys": KEYS.keys() - {"embeddings"}}


@dataclass(frozen=True)
class Column:
    """One position of the switch."""

    name: str
    credits: list[Credit | None]
    estimator: Estimator | None = None
    """None for the advantages that were stored with the episodes."""
    notes: Sequence[str] = ()


def chosen(names: Sequence[str], settings: Mapping[str, Any]) -> dict[str, Estimator]:
    """A setting goes to every method that has it, or as `salt.history` to one."""
    estimators, unused = {}, dict.fromkeys(settings)
    for name in names:
        function = registry.load("credit", name)
        own = {}
        for key in ["keys", *parts.parameters(function, inputs_of(function))]:
            for spelling in (key, f"{name}.{key}"):
                if spelling in settings:
                    own[key] = settings[spelling]
                    unused.pop(spelling, None)
        estimators[name] = estimator(name, **own)
    if unused:
        raise SaltusError(
            f"none of {', '.join(names)} has the setting {next(iter(unused))!r}; "
            "`saltus methods` lists each method's settings, and --methods chooses others"
        )
    return estimators


def columns(
    episodes: list[Episode],
    asked: Mapping[str, Estimator],
    runs: Sequence[Run],
    notes: list[str],
    *,
    insist: bool,
) -> list[Column]:
    """What was stored, then each run's own method, then those asked for.

    Unless the user `insist`s on those, one that is a run's own method appears only with the run's settings.
    """
    found = []
    stored = [_stored(episode) for episode in episodes]
    if any(stored):
        found.append(Column("as trained" if runs else "as logged", stored))
    for run in runs:
        try:
            own = _of_recipe(run.credit)
            if all(_identity(own) != _identity(column.estimator) for column in found if column.estimator):
                taken = [*(column.name for column in found), *(asked if insist else ())]
                name = f"{own.name} ({run.name})" if own.name in taken else own.name
                if not (insist and _identity(own) in map(_identity, asked.values())):
                    found.append(_column(name, own, episodes))
        except SaltusError as error:
            notes.append(f"The method of {run.name} is shown only as trained: {error}.")
    names = {column.name for column in found}
    return found + [_column(name, each, episodes) for name, each in asked.items() if name not in names]


def _identity(method: Estimator) -> object:
    return method.function, method.settings, list(method.keys)


def _column(name: str, method: Estimator, episodes: list[Episode]) -> Column:
    assignment = method(episodes)
    return Column(name, assignment.credits, method, assignment.notes)


def _stored(episode: Episode) -> Credit | None:
    values = np.array([step.advantage for step in episode.steps], dtype=np.float64)
    return Credit(values) if np.isfinite(values).any() else None


def _of_recipe(table: Mapping[str, Any]) -> Estimator:
    settings = dict(table)
    name = settings.pop("method", None)
    if not isinstance(name, str) or name not in registry.provided("credit"):
        raise SaltusError(f"{name!r} is not built in, and the viewer runs no code that a run names")
    for key, value in settings.items():
        if not _is_harmless(key, value):
            raise SaltusError(f"the viewer runs no code, model or pattern that a run names, as its {key} may")
    return estimator(name, **settings)


def _is_harmless(key: str, value: Any) -> bool:
    if isinstance(value, list):
        return all(_is_harmless(key, item) for item in value)
    if isinstance(value, str):
        allowed = _PARTS.get(key, ())
        return key in _WORDS or all(name.strip() in allowed for name in value.split(","))
    return isinstance(value, int | float)


def describe_column(column: Column) -> dict[str, Any]:
    """`rule` tells the page which arithmetic applies. Only a built-in method has one."""
    if (method := column.estimator) is None:
        return {"name": column.name, "stored": True, "summary": "The advantages stored with the episodes."}
    summary, _, rest = (inspect.getdoc(method.function) or "").partition("\n\n")
    keys = ", ".join(label(key.function) for key in method.keys)
    return {
        "name": column.name,
        "rule": method.name if method.name in registry.provided("credit") else None,
        "summary": summary,
        "equation": rest.partition("\n\n")[0],
        "settings": {
            key: value if isinstance(value, int | float) else str(value)
            for key, value in (method.settings | {"keys": keys or None}).items()
            if value is not None
        },
    }
