"""Reading a recipe, applying changes to it, and refusing a faulty one before any model loads."""

import copy
import logging
import os
import re
from collections.abc import Collection, Mapping
from functools import cache
from pathlib import Path
from typing import Any

from saltus import parts
from saltus.arguments import by_key
from saltus.bundled import BUNDLED
from saltus.engine.tiny import tiny_shape
from saltus.errors import SaltusError, unknown
from saltus.parts import flatten
from saltus.rollout import RolloutSettings
from saltus.train import slots, variables
from saltus.train.combinations import check_stage, check_together
from saltus.train.environments import ENV
from saltus.train.keys import T, validated
from saltus.train.layers import assign, find_recipe, is_bundled, laid_over, read_tables, with_method
from saltus.train.roles import check_roles
from saltus.train.settings import MAIN, METHOD_TABLES, STAGE_TABLES, ObjectiveSettings, Recipe
from saltus.train.slot import Folders, Slot

log = logging.getLogger("saltus")


def load_recipe(name: str | Path | None, changes: Mapping[str, Any] | None = None) -> Recipe:
    """Read a recipe and fill in every default.

    `changes` maps dotted keys to values. `None` restores a default, and a class or function names itself.
    """
    changes = dict(flatten(by_key(changes, "changes")))
    if name and name in BUNDLED and not is_bundled(name):
        _check_namesake(str(name), changes)
    data, folders = read_tables(name, changes)
    data = variables.filled(data, find_recipe(name).parent if name else None)
    stages = validated(Recipe, data).stages
    shared = {key: value for key, value in data.items() if key not in ("stages", *METHOD_TABLES)}
    swaps = {key: value for key, value in changes.items() if key.startswith(("env.", "agent."))}
    resolved = {stage: _resolve_stage(stage, shared, own, folders, swaps) for stage, own in stages.items()}
    return _resolve(data, folders, changes).model_copy(update={"stages": resolved})


def _check_namesake(name: str, changes: Mapping[str, Any]) -> None:
    """Whoever types a bundled name may not know of the run, and so has not chosen to trust its code."""
    from saltus.train.trust import check_trust  # It imports this module.

    check_trust(name, changes, f"if you mean that run and trust it, give it as ./{name}")
    say_run_is_meant(Path(name).resolve())


@cache
def say_run_is_meant(run: Path) -> None:
    log.info("Using the run ./%s, and not the bundled recipe of that name.", run.name)


def _resolve_stage(
    name: str, shared: dict[str, Any], own: dict[str, Any], folders: Folders, changes: Mapping[str, Any]
) -> dict[str, Any]:
    """It takes its `method` from another recipe or from the defaults, and the rest from the main stage."""
    if not re.fullmatch("[a-z][a-z0-9_]*", name) or name in (MAIN, "warmup", "before", "after"):
        raise SaltusError(f"a stage cannot be called {name!r}; use another word in lower case")
    prefix, own = f"stages.{name}.", dict(own)
    found = {key.removeprefix(prefix): folder for key, folder in folders.items() if key.startswith(prefix)}
    if (method := parts.check(own.pop("method", None), str | Path | None, f"{prefix}method")) is not None:
        shared = variables.filled(with_method(shared, find_recipe(method, found["method"]), found), None)
    for key in own.keys() - set(STAGE_TABLES):
        raise unknown("key", prefix + key, [prefix + table for table in ("method", *STAGE_TABLES)])
    try:
        recipe = _resolve(laid_over(copy.deepcopy(shared), own), {**folders, **found}, changes)
    except SaltusError as error:
        raise SaltusError(f"in the stage {name}: {error}") from None
    if recipe.critic_guides:
        raise SaltusError(f"in the stage {name}: a critic that guides sampling belongs in the last stage")
    return recipe.model_dump(include=set(STAGE_TABLES), exclude_none=True)


def _resolve(data: dict[str, Any], folders: Folders, changes: Mapping[str, Any]) -> Recipe:
    recipe = validated(Recipe, data)
    for slot in slots.SLOTS:
        table = getattr(recipe, slot.table)
        if slot in slots.OPTIONAL and not table:
            continue
        if f"{slot.table}.{slot.key}" in changes:
            table = _without_stale_settings(slot, table, changes)
        if slot is slots.AGENT and ENV.has_outside(data["env"]):
            table = slots.relaying(table)
        data[slot.table] = slot.resolve(table, folders)
    slots.check_agent(data["agent"])
    slots.critic_settings(recipe.critic)
    if "concurrency" not in recipe.rollout.model_fields_set and (most := ENV.concurrency(data["env"])):
        data.setdefault("rollout", {})["concurrency"] = most
    if limits := _hosting_limits(recipe.rollout, data["env"], changes):
        data.setdefault("rollout", {}).update(limits)
    data["objective"] = recipe.objective.model_dump() | slots.resolve_terms(
        recipe.objective.model_extra or {}
    )
    needed = slots.make_objective(ObjectiveSettings(**data["objective"])).signals
    data["signals"] = slots.resolve_signals(
        recipe.signals, [*slots.make_estimator(data["credit"]).signals, *needed]
    )
    if tiny_shape(recipe.model.name) and (recipe.model.lora_rank or recipe.model.top_layers):
        data["model"] |= {"lora_rank": 0, "top_layers": None}
    check_together(recipe := validated(Recipe, data))
    check_roles(recipe)
    check_stage(recipe)
    return recipe


def _hosting_limits(
    rollout: RolloutSettings, env: Mapping[str, Any], changes: Mapping[str, Any]
) -> dict[str, Any]:
    """The rollout settings that the environment's `hosting` asks for.

    They are defaults. They also tighten a recipe's own values if it is `changes` that calls for them, since
    those values were then chosen for a cheaper environment.
    """
    hosting = ENV.hosting(env)
    unchanged = {key: value for key, value in env.items() if key == ENV.key or f"env.{key}" not in changes}
    is_new = hosting != ENV.hosting(unchanged)
    limits = {}
    for key, safer in (("concurrency", min), ("step_timeout", max)):
        if key in hosting and key not in rollout.model_fields_set:
            limits[key] = hosting[key]
        elif key in hosting and is_new and f"rollout.{key}" not in changes:
            limits[key] = safer(hosting[key], getattr(rollout, key))
    return limits


def load_environment(name: str, changes: Mapping[str, Any] | None) -> tuple[parts.Part, RolloutSettings]:
    """An environment by its name, or a recipe's. Its own settings need no `env.` before them."""
    changes = {
        key if key.startswith(("env.", "rollout.")) else f"env.{key}": value
        for key, value in flatten(by_key(changes, "changes"))
    }
    if name not in (*ENV.built_in, *BUNDLED) and (stored := Path(name, "recipe.toml")).is_file():
        raise SaltusError(f"{name} is a run, which may name anybody's code; if you trust it, give {stored}")
    is_recipe = (
        name not in ENV.built_in and (name in BUNDLED or Path(name).exists()) and not name.endswith(".py")
    )
    if is_recipe:
        recipe = load_recipe(BUNDLED.get(name, name), changes)
    else:
        recipe = load_recipe(None, {"env.name": name} | changes)
    return ENV.bind(recipe.env), recipe.rollout


def load_settings(name: Path | None, changes: Mapping[str, Any]) -> Recipe:
    """A recipe, or else the defaults, with none of the parts that it names imported or checked."""
    return validated(Recipe, read_tables(name, changes)[0])


def load_tables(
    kind: type[T], name: str | Path | None, changes: Mapping[str, Any], paths: Collection[str] = ()
) -> T:
    """A recipe of another kind, whose tables are all fixed. The keys in `paths` name files.

    A variable is not filled in if it is unset, or if only a run names it: opening a run needs no secret.
    """
    command = field.default if (field := kind.model_fields.get("command")) else ""
    data, folders = read_tables(name, dict(flatten(changes)), command)
    is_run = name and not is_bundled(name) and Path(name).is_dir()
    distrusted = variables.borrowed(data).keys() - dict(flatten(changes)).keys() if is_run else set()
    data = variables.filled(data, find_recipe(name).parent if name else None, distrusted, insist=False)
    for key, value in list(flatten(data)):
        if key in paths and isinstance(value, str):
            assign(data, key, parts.path_from(folders[key], value).resolve())
    return validated(kind, data)


def code_of(recipe: Recipe) -> dict[str, str]:
    """The digests of the user's own files, by the keys that name them."""
    return {
        key: digest for key, value in flatten(recipe.model_dump()) if (digest := parts.file_digest(value))
    }


def files_of(recipe: Recipe) -> list[Path]:
    """The files and folders that a recipe names. Their paths have all been made absolute."""
    values = (value for _, value in flatten(recipe.model_dump()))
    items = (item for value in values for item in (value if isinstance(value, list | tuple) else [value]))
    named = (Path(item) for item in items if isinstance(item, str))
    return [path for path in named if path.is_absolute() and os.path.lexists(path)]


def _without_stale_settings(slot: Slot, table: dict[str, Any], changes: Mapping[str, Any]) -> dict[str, Any]:
    """Swapping a part must not fail on settings that the recipe meant for the old one."""
    part, given = slot.load(table)
    taken = [*parts.parameters(part, slot.inputs(part)), *slot.beside]
    stale = [key for key in given if key not in taken and f"{slot.table}.{key}" not in changes]
    if stale:
        log.info(
            "Leaving out %s, which %s does not take.",
            ", ".join(f"{slot.table}.{key}" for key in stale),
            table.get(slot.key),
        )
    return {key: value for key, value in table.items() if key not in stale}
