"""Training every variant of a recipe on the same seeds."""

import logging
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from saltus.arguments import by_key, several
from saltus.audit.comparison import Comparison, check_folder, comparison_of
from saltus.audit.runs import find_runs
from saltus.audit.variants import check_estimators, variants_of
from saltus.errors import SaltusError
from saltus.recipe.load import code_of
from saltus.recipe.schema import Recipe
from saltus.recipe.trust import check_trust
from saltus.seeds import derive
from saltus.train import train
from saltus.train.folder import RunFolder
from saltus.train.loop import trainable
from saltus.train.summary import read_summary

log = logging.getLogger("saltus")


def compare(
    recipe: str | Path,
    methods: Sequence[str] = (),
    *,
    vary: Mapping[str, Sequence[Any]] | None = None,
    seeds: int = 3,
    changes: Mapping[str, Any] | None = None,
    out: str | Path | None = None,
    trust_code: bool = False,
    progress: bool = False,
) -> Comparison:
    """Train each estimator with each combination of the values in `vary`, on `seeds` seeds from the recipe's.

    To compare whole methods, leave out `methods`, and give `vary={"method": [...]}`.
    Calling it again resumes where it stopped. `out` gets a folder for each run, and the table and the plot.
    """
    if not trust_code:
        check_trust(recipe, changes)
    if seeds < 1:
        raise SaltusError("a comparison needs at least one seed")
    folder = Path(out or f"runs/{Path(recipe).stem}-compared")
    check_folder(folder)
    methods = several(methods, "methods")
    check_estimators(methods)
    variants = variants_of(recipe, methods, by_key(vary, "vary"), by_key(changes, "changes"))
    # Any fault shows now, before anything trains.
    recipes = {name: _load_variant(recipe, name, variant) for name, variant in variants.items()}
    first = min(resolved.seed for resolved in recipes.values())
    for name, resolved in recipes.items():
        for path in (folder / _folder_name(name)).glob("seed-*"):
            _check_same(RunFolder(path), resolved, folder)
    # Seed by seed, so that a comparison that is stopped half way is still a fair one.
    plan = [
        (folder / _folder_name(name) / f"seed-{seed}", variant | {"seed": seed})
        for seed in range(first, first + seeds)
        for name, variant in variants.items()
    ]
    for number, (path, variant) in enumerate(plan, start=1):
        log.info("Run %d of %d: %s", number, len(plan), path)
        train(recipe, variant, out=path, resume=True, progress=progress)
    comparison = comparison_of(find_runs((path for path, _ in plan), vary or ()))
    comparison.write(folder)
    log.info("The plot is %s", folder / "comparison.svg")
    return comparison


def _load_variant(recipe: str | Path, name: str, changes: Mapping[str, Any]) -> Recipe:
    try:
        return trainable(recipe, changes)
    except SaltusError as error:
        raise SaltusError(f"in the variant {name}: {error}") from error


def _check_same(run: RunFolder, recipe: Recipe, folder: Path) -> None:
    """Refuse to resume a comparison with another recipe or other code than it began with."""
    changed = [key for key in run.differences(recipe) if key != "seed"] if run.recipe.exists() else []
    if run.summary.exists():
        stored, current = read_summary(run.summary).code, code_of(recipe)
        changed += [f"version of the file in {key}" for key in stored if stored[key] != current.get(key)]
    if changed:
        raise SaltusError(f"{folder} holds runs with another {changed[0]}; choose another --out")


def _folder_name(variant: str) -> str:
    """A readable name that stays inside the comparison's folder, and that no other variant has."""
    name = variant.replace(" ", ",")
    safe = re.sub(r"[^a-z0-9_=,.-]+", "_", name.lower()).strip(".")[-100:]
    return name if safe == name and "," not in variant else f"{safe.lstrip('.')}-{derive(variant):08x}"
