"""Reading a recipe, applying changes to it, and refusing a faulty one before any model loads."""

import copy
import logging
import re
import tomllib
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from typing import Any, TypeVar

import pydantic

from saltus import parts
from saltus.bundled import BUNDLED, FOR_COMMANDS
from saltus.engine.loading import choose_device
from saltus.engine.tiny import tiny_shape
from saltus.errors import SaltusError, check_format, unknown
from saltus.rollout import RolloutSettings
from saltus.rollout.settings import Role
from saltus.rollout.teachers import TEACHERS
from saltus.settings import Table
from saltus.train import slots
from saltus.train.combinations import check_stage
from saltus.train.environments import ENV
from saltus.train.roles import check_roles
from saltus.train.settings import FORMAT, MAIN, METHOD_TABLES, STAGE_TABLES, ObjectiveSettings, Recipe
from saltus.train.slot import Folders, Slot

log = logging.getLogger("saltus")
T = TypeVar("T", bound=Table)


def find_recipe(name: str | Path, folder: Path = Path()) -> Path:
    """A bundled name; or a file or a run folder, read from `folder`."""
    if isinstance(name, str) and name in (bundled := BUNDLED | FOR_COMMANDS):
        return bundled[name]
    path = folder / name / "recipe.toml" if (folder / name).is_dir() else folder / name
    if path.is_file():
        return path
    if path.suffix or len(Path(name).parts) > 1:
        raise SaltusError(f"there is no recipe at {path}")
    raise unknown("recipe", str(name), BUNDLED)


def load_recipe(name: str | Path | None, changes: Mapping[str, Any] | None = None) -> Recipe:
    """Read a recipe and fill in every default.

    `changes` maps dotted keys to values. `None` restores a default, and a class or function names itself.
    """
    changes = dict(flatten(changes or {}))
    data, folders = _changed(name, changes)
    stages = _validate(data).stages
    shared = {key: value for key, value in data.items() if key not in ("stages", *METHOD_TABLES)}
    swaps = {key: value for key, value in changes.items() if key.startswith(("env.", "agent."))}
    resolved = {stage: _resolve_stage(stage, shared, own, folders, swaps) for stage, own in stages.items()}
    return _resolve(data, folders, changes).model_copy(update={"stages": resolved})


def _resolve_stage(
    name: str, shared: dict[str, Any], own: dict[str, Any], folders: Folders, changes: Mapping[str, Any]
) -> dict[str, Any]:
    """It takes its `method` from another recipe or from the defaults, and the rest from the main stage."""
    if not re.fullmatch("[a-z][a-z0-9_]*", name) or name in (MAIN, "warmup", "before", "after"):
        raise SaltusError(f"a stage cannot be called {name!r}; use another word in lower case")
    prefix, own = f"stages.{name}.", dict(own)
    found = {key.removeprefix(prefix): folder for key, folder in folders.items() if key.startswith(prefix)}
    if (method := own.pop("method", None)) is not None:
        shared = _with_method(shared, find_recipe(str(method), found["method"]), found)
    for key in own.keys() - set(STAGE_TABLES):
        raise unknown("key", prefix + key, [prefix + table for table in ("method", *STAGE_TABLES)])
    try:
        recipe = _resolve(_laid_over(copy.deepcopy(shared), own), {**folders, **found}, changes)
    except SaltusError as error:
        raise SaltusError(f"in the stage {name}: {error}") from None
    if recipe.critic_guides:
        raise SaltusError(f"in the stage {name}: a critic that guides sampling belongs in the last stage")
    return recipe.model_dump(include=set(STAGE_TABLES), exclude_none=True)


def _resolve(data: dict[str, Any], folders: Folders, changes: Mapping[str, Any]) -> Recipe:
    recipe = _validate(data)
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
    data["objective"] = recipe.objective.model_dump() | slots.resolve_terms(
        recipe.objective.model_extra or {}
    )
    needed = slots.make_objective(ObjectiveSettings(**data["objective"])).signals
    data["signals"] = slots.resolve_signals(
        recipe.signals, [*slots.make_estimator(data["credit"]).signals, *needed]
    )
    if tiny_shape(recipe.model.name) and (recipe.model.lora_rank or recipe.model.top_layers):
        data["model"] |= {"lora_rank": 0, "top_layers": None}
    _check_together(recipe := _validate(data))
    check_roles(recipe)
    check_stage(recipe)
    return recipe


def load_environment(name: str, changes: Mapping[str, Any] | None) -> tuple[parts.Part, RolloutSettings]:
    """An environment by its name, or a recipe's. Its own settings need no `env.` before them."""
    changes = {
        key if key.startswith(("env.", "rollout.")) else f"env.{key}": value
        for key, value in flatten(changes or {})
    }
    if name not in (*ENV.built_in, *BUNDLED) and (stored := Path(name, "recipe.toml")).is_file():
        raise SaltusError(f"{name} is a run, which may name anybody's code; if you trust it, give {stored}")
    is_recipe = (
        name not in ENV.built_in and (name in BUNDLED or Path(name).exists()) and not name.endswith(".py")
    )
    recipe = load_recipe(name, changes) if is_recipe else load_recipe(None, {"env.name": name} | changes)
    return ENV.bind(recipe.env), recipe.rollout


def load_settings(name: Path | None, changes: Mapping[str, Any]) -> Recipe:
    """A recipe, or else the defaults, with none of the parts that it names imported or checked."""
    return _validate(_changed(name, changes)[0])


def load_tables(
    kind: type[T], name: str | Path | None, changes: Mapping[str, Any], paths: Collection[str] = ()
) -> T:
    """A recipe of another kind, whose tables are all fixed. The keys in `paths` name files."""
    command = field.default if (field := kind.model_fields.get("command")) else ""
    data, folders = _changed(name, dict(flatten(changes)), command)
    for key, value in list(flatten(data)):
        if key in paths and isinstance(value, str):
            _assign(data, key, (folders[key] / Path(value).expanduser()).resolve())
    return _validate_as(kind, data)


def _changed(
    name: str | Path | None, changes: Mapping[str, Any], command: str = "train"
) -> tuple[dict[str, Any], dict[str, Path]]:
    """A recipe's tables with the changes made, and each value's folder."""
    folders: dict[str, Path] = {}
    data = {} if name is None else _read(find_recipe(name), folders)
    if (
        name is not None
        and (meant := data.get("command", "train" if name in BUNDLED else command)) != command
    ):
        raise SaltusError(f"{name} is for `saltus {meant}`")
    if (method := changes.get("method")) is not None:
        data = _with_method(data, find_recipe(str(method)), folders, agent=changes.get("agent.name"))
    for key, value in changes.items():
        if key != "method":
            _assign(data, key, _anchored(parts.name_of(value) if callable(value) else value, Path.cwd(), key))
    return data, folders | dict.fromkeys(changes, Path.cwd())


def _read(path: Path, folders: dict[str, Path], children: tuple[Path, ...] = ()) -> dict[str, Any]:
    """A file's tables, laid over those of the recipe that it `extends`. Notes each value's folder."""
    try:
        data = _anchored(tomllib.loads(path.read_text(encoding="utf-8-sig")), path.parent)
    except UnicodeDecodeError:
        raise SaltusError(f"{path} is not UTF-8 text; save it as UTF-8") from None
    except tomllib.TOMLDecodeError as error:
        raise SaltusError(f"{path} is not valid TOML: {error}") from None
    check_format(path, data.get("format"), FORMAT)
    for key, _ in flatten(data):
        folders.setdefault(key, path.parent)
    if path.resolve() in children:
        raise SaltusError(f"{path} extends itself, directly or through another recipe")
    inherited, children = {}, (*children, path.resolve())
    if (parent := data.pop("extends", None)) is not None:
        inherited = _read(find_recipe(str(parent), path.parent), folders, children)
        inherited.pop("about", None)
    if (method := data.pop("method", None)) is not None:
        other = find_recipe(str(method), path.parent)
        inherited = _with_method(inherited, other, folders, children, _agent_in(data))
    return _laid_over(inherited, data)


def _agent_in(data: Mapping[str, Any]) -> object:
    return dict(flatten(data)).get("agent.name")


def _with_method(
    data: dict[str, Any],
    path: Path,
    folders: dict[str, Path],
    children: tuple[Path, ...] = (),
    agent: object = None,
) -> dict[str, Any]:
    """With another recipe's way of learning in place of its own."""
    other = _read(path, folders, children)
    if other.get("stages"):
        raise SaltusError(
            f"method = {path.stem!r} names a recipe with stages; use extends, or one stage's method"
        )
    if (needed := _agent_in(other)) not in (None, "chat") and not (agent or _agent_in(data)):
        raise SaltusError(
            f"method = {path.stem!r} leaves its agent out; set agent.name = {needed!r} too, or use extends"
        )
    passes = {key: other.get("train", {}).get(key) for key in ("epochs", "minibatches")}
    kept = {key: value for key, value in data.items() if key not in METHOD_TABLES}
    taken = {key: other[key] for key in METHOD_TABLES if key in other}
    return _overlaid(kept | taken, {"train": passes, "about": {"method": path.stem}})


def _laid_over(inherited: dict[str, Any], data: dict[str, Any]) -> dict[str, Any]:
    for slot in slots.SLOTS:  # Another part starts from its own defaults.
        ours, theirs = data.get(slot.table), inherited.get(slot.table)
        if isinstance(ours, dict) and isinstance(theirs, dict):
            before = theirs.get(slot.key, slot.default)
            shared = {key: theirs[key] for key in slot.beside if key in theirs and slot is not ENV}
            inherited[slot.table] = theirs if ours.get(slot.key, before) == before else shared
    return _overlaid(inherited, data)


def _overlaid(below: Any, above: Any) -> Any:
    if not (isinstance(below, dict) and isinstance(above, dict)):
        return above
    return below | {key: _overlaid(below.get(key), value) for key, value in above.items()}


def flatten(table: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Each value of nested tables, with its dotted key."""
    for key, value in table.items():
        if isinstance(value, Mapping) and value:
            yield from flatten(value, f"{prefix}{key}.")
        else:
            yield prefix + key, value


def code_of(recipe: Recipe) -> dict[str, str]:
    """The digests of the user's own files, by the keys that name them."""
    return {
        key: digest for key, value in flatten(recipe.model_dump()) if (digest := parts.file_digest(value))
    }


def _assign(data: dict[str, Any], key: str, value: Any) -> None:
    *tables, last = key.split(".")
    for name in tables:
        data = data.setdefault(name, {})
        if not isinstance(data, dict):
            raise SaltusError(f"cannot set {key}: {name} is a value, not a table")
    if isinstance(data.get(last), dict) and value is not None:
        raise SaltusError(
            f"{key} is a table; set one of its keys, as in {key}.{next(iter(data[last]), 'name')}"
        )
    data[last] = value


def _anchored(value: Any, folder: Path, key: str = "") -> Any:
    """Paths made absolute, so that a run can be resumed or evaluated from anywhere."""
    if isinstance(value, dict):
        return {name: _anchored(item, folder, f"{key}.{name}".lstrip(".")) for name, item in value.items()}
    if isinstance(value, list):
        return [_anchored(item, folder, key) for item in value]
    if not isinstance(value, str | Path):
        return value
    if key in ("agent.system", "agent.instruction", "agent.guide", "prompt.instruction", "loss.refusal"):
        return value
    text = str(value)
    is_path = (
        key == "model.template"
        or (key == "warmup.teacher" and text not in TEACHERS)
        or (
            key in ("model.name", "judge.model", "profile.model")
            and not tiny_shape(text)
            and (folder / text / "config.json").is_file()
        )
    )
    return str((folder / Path(text).expanduser()).resolve()) if is_path else parts.anchor(text, folder)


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


def _validate(data: dict[str, Any]) -> Recipe:
    return _validate_as(Recipe, data)


def _validate_as(kind: type[T], data: dict[str, Any]) -> T:
    try:
        return kind.model_validate(_without_none(kind, data))
    except pydantic.ValidationError as error:
        fault = error.errors()[0]
        key = ".".join(map(str, fault["loc"]))
        if fault["type"] == "extra_forbidden":
            raise _unknown_key(kind, next(flatten({key: fault["input"]}))[0]) from None
        if fault["type"] in ("dict_type", "model_type"):
            raise SaltusError(
                f"{key} is a table; set one of its keys, as in [{key}] or --set {key}.name=..."
            ) from None
        raise parts.refusal(key, fault["input"], [fault]) from None


def _without_none(kind: type[Table], table: dict[str, Any]) -> dict[str, Any]:
    """A `None` asks for the default. Under a misspelt key of a fixed table it stays, to be refused."""

    def clean(table: dict[str, Any], prefix: str) -> dict[str, Any]:
        return {
            key: clean(value, f"{prefix}{key}.") if isinstance(value, dict) else value
            for key, value in table.items()
            if value is not None or not (prefix + key in known or prefix.startswith(open_tables))
        }

    known = {*known_keys(kind), *kind.model_fields}
    named = (
        *(slot.table for slot in slots.SLOTS),
        "stages",
        "signals",
        "objective",
        "rollout.roles",
        "model.template_options",
        "model.image_options",
    )
    open_tables = tuple(f"{name}." for name in named)
    return clean(table, "")


def known_keys(table: type[Table], prefix: str = "") -> Iterator[str]:
    for name, field in table.model_fields.items():
        if isinstance(field.annotation, type) and issubclass(field.annotation, Table):
            yield from known_keys(field.annotation, f"{prefix}{name}.")
        else:
            yield prefix + name


def _unknown_key(kind: type[Table], key: str) -> SaltusError:
    named = ["extends", "method", *(f"{slot.table}.{slot.key}" for slot in slots.SLOTS)]
    known = [*known_keys(kind), *(named if kind is Recipe else ())]
    table, _, name = key.rpartition(".")
    if table.startswith("rollout.roles."):
        known = list(known_keys(Role, f"{table}."))
    siblings = [other for other in known if other.rpartition(".")[0] == table]
    elsewhere = [other for other in known if other.rpartition(".")[2] == name]
    if elsewhere and not parts.near_miss(name, [other.rpartition(".")[2] for other in siblings]):
        return SaltusError(f"unknown key {key!r}; did you mean {' or '.join(map(repr, elsewhere))}?")
    return unknown("key", key, siblings or known)


def _check_together(recipe: Recipe) -> None:
    choose_device(recipe.engine.device)
    recipe.judge.check("judge")
    recipe.endpoint.check("endpoint")
    recipe.writer.check("writer")
    if recipe.model.quantize and not recipe.model.lora_rank:
        raise SaltusError(
            "model.quantize needs a pretrained model and a model.lora_rank: 4-bit weights cannot train"
        )
    if recipe.model.template and not Path(recipe.model.template).is_file():
        raise SaltusError(f"model.template: there is no file {recipe.model.template}")
    if (
        recipe.warmup.teacher not in TEACHERS
        and recipe.warmup.updates
        and not Path(recipe.warmup.teacher).exists()
    ):
        raise SaltusError(
            f"warmup.teacher is random, expert or a file of episodes; there is no {recipe.warmup.teacher}"
        )
    if recipe.warmup.teacher not in TEACHERS and not recipe.warmup.updates:
        raise SaltusError(
            "warmup.teacher names a file, and warmup.updates is 0; say how many updates imitate it"
        )
