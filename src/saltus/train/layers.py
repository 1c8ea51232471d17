"""A recipe's tables as they were written: a file, laid over those that it extends, and then changed."""

import tomllib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from saltus import credentials, files, parts
from saltus.bundled import BUNDLED, FOR_COMMANDS
from saltus.engine.tiny import tiny_shape
from saltus.errors import SaltusError, check_format, unknown
from saltus.parts import flatten
from saltus.rollout.teachers import TEACHERS
from saltus.train import slots
from saltus.train.environments import ENV
from saltus.train.settings import FORMAT, METHOD_TABLES


def is_bundled(name: str | Path) -> bool:
    """Whether a command's argument means a bundled recipe. A run's folder of the same name wins."""
    return name in BUNDLED | FOR_COMMANDS and not files.is_run(Path(name))


def find_recipe(name: str | Path, folder: Path | None = None) -> Path:
    """A bundled name, a file or a run folder.

    An `extends` or a `method` is read from a `folder`, and there a bundled name means only that recipe.
    """
    if name in (bundled := BUNDLED | FOR_COMMANDS) and (folder or is_bundled(name)):
        return bundled[str(name)]
    if (path := parts.path_from(folder or Path(), name)).is_dir():
        path /= "recipe.toml"
    if path.is_file():
        return path
    if ".py:" in str(name):
        raise SaltusError(
            f"{name} is no recipe; name it in a TOML file, as env.name (docs/own-environment.md)"
        )
    if path.suffix or len(Path(name).parts) > 1:
        raise SaltusError(f"there is no recipe at {path}")
    raise unknown("recipe", str(name), BUNDLED)


def read_tables(
    name: str | Path | None, changes: Mapping[str, Any], command: str = "train"
) -> tuple[dict[str, Any], dict[str, Path]]:
    """A recipe's tables with the changes made, and each value's folder."""
    folders: dict[str, Path] = {}
    data = {} if name is None else _read(find_recipe(name), folders)
    if (
        name is not None
        and (meant := data.get("command", "train" if is_bundled(name) else command)) != command
    ):
        raise SaltusError(f"{name} is for `saltus {meant}`")
    if (method := changes.get("method")) is not None:
        data = with_method(data, find_recipe(str(method), Path()), folders, agent=changes.get("agent.name"))
    for key, value in changes.items():
        if key != "method":
            assign(data, key, _anchored(parts.name_of(value) if callable(value) else value, Path.cwd(), key))
    credentials.notice(data)
    return data, folders | dict.fromkeys(changes, Path.cwd())


def _read(path: Path, folders: dict[str, Path], children: tuple[Path, ...] = ()) -> dict[str, Any]:
    """A file's tables, laid over those of the recipe that it `extends`. Notes each value's folder."""
    try:
        data = _anchored(parts.parse_toml(path.read_text(encoding="utf-8-sig"), path), path.parent)
    except UnicodeDecodeError:
        raise SaltusError(f"{path} is not UTF-8 text; save it as UTF-8") from None
    except tomllib.TOMLDecodeError as error:
        raise SaltusError(f"{path} is not valid TOML: {error}") from None
    check_format(path, data.get("format"), FORMAT)
    if {"format", "engine"} <= data.keys():  # A run's own recipe, which lists every setting that it had.
        _keep_split(data.get("env"))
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
        inherited = with_method(inherited, other, folders, children, _agent_in(data))
    return laid_over(inherited, data)


def _keep_split(env: object) -> None:
    """A run that was stored without `split_by` had its task file split by row."""
    if isinstance(env, dict):
        if env.get("name") in ("code", "documents", "math", "outside", "search", "support"):
            env.setdefault("split_by", "row")
        for member in env["of"].values() if isinstance(env.get("of"), dict) else ():
            _keep_split(member)


def _agent_in(data: Mapping[str, Any]) -> object:
    return dict(flatten(data)).get("agent.name")


def with_method(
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
    if not isinstance(train := other.get("train", {}), dict):
        raise SaltusError(f"in {path}, train is a table, as in [train]")
    passes = {key: train.get(key) for key in ("epochs", "minibatches")}
    kept = {key: value for key, value in data.items() if key not in METHOD_TABLES}
    taken = {key: other[key] for key in METHOD_TABLES if key in other}
    return parts.overlaid(kept | taken, {"train": passes, "about": {"method": path.stem}})


def laid_over(inherited: dict[str, Any], data: dict[str, Any]) -> dict[str, Any]:
    for slot in slots.SLOTS:  # Another part starts from its own defaults.
        ours, theirs = data.get(slot.table), inherited.get(slot.table)
        if isinstance(ours, dict) and isinstance(theirs, dict):
            before = theirs.get(slot.key, slot.default)
            shared = {key: theirs[key] for key in slot.beside if key in theirs and slot is not ENV}
            inherited[slot.table] = theirs if ours.get(slot.key, before) == before else shared
    return parts.overlaid(inherited, data)


def assign(data: dict[str, Any], key: str, value: Any) -> None:
    *tables, last = key.split(".")
    if len(tables) > parts.DEPTH:
        raise SaltusError(f"cannot set {key:.40}...: it is nested more than {parts.DEPTH} levels deep")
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
            and (parts.path_from(folder, text) / "config.json").is_file()
        )
    )
    return str(parts.path_from(folder, text).resolve()) if is_path else parts.anchor(text, folder)
