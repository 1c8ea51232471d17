"""The variants of a recipe that `--methods` and `--vary` describe."""

import itertools
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from saltus import parts, registry
from saltus.arguments import several
from saltus.credit.contract import provenance_of
from saltus.errors import SaltusError, unknown
from saltus.parts import flatten
from saltus.recipe.kinds import BoundEstimator
from saltus.recipe.load import load_recipe
from saltus.report.catalogue import beyond_estimator

SHARED = ("pool", "keys")
"""The settings that carry over to another estimator. Any other may mean something else to it."""


def check_estimators(methods: Sequence[str]) -> None:
    """Refuse a name that is more than an estimator, since its estimator alone would train under that name."""
    for name in methods:
        is_estimator = name in registry.provided("credit")
        if name in registry.entries() and (beyond_estimator(name) or not is_estimator):
            tables = ", ".join(f"[{table}]" for table in beyond_estimator(name) or ["credit"])
            listed = ",".join(methods)
            alone = f", or --vary credit.method={name} for its estimator alone" if is_estimator else ""
            raise SaltusError(
                f"--methods takes estimators, and {name} also sets {tables}; "
                f"use --vary method={listed} to compare whole methods{alone}"
            )


def variants_of(
    recipe: str | Path, methods: Sequence[str], vary: Mapping[str, Sequence[Any]], changes: Mapping[str, Any]
) -> dict[str, dict[str, Any]]:
    """The changes to the recipe for each variant, by its name."""
    changes, methods = dict(flatten(changes)), several(methods, "methods")
    vary = {key: several(values, f"vary[{key!r}]") for key, values in vary.items()}
    if "seed" in vary:
        raise SaltusError("vary the seed with --seeds")
    if not all(vary.values()):
        raise SaltusError("each key that varies needs at least one value")
    if sum(map(bool, (methods, "method" in vary, "credit.method" in vary))) > 1:
        raise SaltusError(
            "--methods, --vary method and --vary credit.method each choose the estimator; give only one"
        )
    if "method" in vary:
        grid = (dict(zip(vary, values, strict=True)) for values in itertools.product(*vary.values()))
        return {" ".join(f"{key}={value}" for key, value in cell.items()): changes | cell for cell in grid}
    methods = list(map(str, vary.pop("credit.method", methods)))
    base = load_recipe(recipe, without_settings(changes))
    taken = {method: _settings_of(method) for method in methods or [base.credit["method"]]}
    known = set().union(*taken.values())
    for key in filter(_is_setting, [*vary, *changes]):
        if key not in known:
            raise unknown("key", key, known)
    variants = {}
    for (method, keys), values in itertools.product(taken.items(), itertools.product(*vary.values())):
        varied = dict(zip(vary, values, strict=True))
        variant = {
            key: value for key, value in {**changes, **varied}.items() if key in keys or not _is_setting(key)
        }
        name = " ".join([method, *(f"{key}={value}" for key, value in varied.items() if key in variant)])
        if parts.anchor(method, Path.cwd()) != base.credit["method"]:
            reset = (key for key in base.credit if not (key in SHARED and f"credit.{key}" in keys))
            unused = [f"signals.{signal}" for signal in _unused_signals(method, base.signals)]
            kept = {key: value for key, value in variant.items() if key.rpartition(".")[0] not in unused}
            # With another estimator, the run is no longer of the recipe's method.
            variant = dict.fromkeys([*(f"credit.{key}" for key in reset), *unused, "about.method"]) | kept
        variants[name] = variant | {"credit.method": method}
    return variants


def _unused_signals(method: str, tables: Mapping[str, Any]) -> list[str]:
    """The signals that a registered estimator does not read. One from a user's file may read any."""
    if method not in registry.provided("credit"):
        return []
    provenance = provenance_of(registry.load("credit", method))
    return [
        name for name in tables if name not in {signal.partition(".")[0] for signal in provenance.signals}
    ]


def without_settings(changes: Mapping[str, Any]) -> dict[str, Any]:
    """The changes that do not depend on the estimator."""
    return {key: value for key, value in flatten(changes) if not _is_setting(key)}


def _is_setting(key: str) -> bool:
    return key.startswith("credit.") and key != "credit.method"


def _settings_of(method: str) -> set[str]:
    return {f"credit.{key}" for key in BoundEstimator.keys_taken({"method": method})} - {"credit.method"}
