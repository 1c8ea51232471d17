"""Parts are the environments, agents, estimators and loss terms that a recipe names.

Built-in or not, a part is a plain class or function, and its keyword parameters are its settings.
"""

import difflib
import importlib
import importlib.util
import inspect
import math
import re
import sys
import typing
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from types import ModuleType
from typing import Any

from saltus import credentials
from saltus.errors import SaltusError, describe, unknown
from saltus.seeds import derive

Part = Callable[..., Any]
DEPTH = 50
"""The most tables and lists inside one another, in settings."""


def load(name: str, built_in: Mapping[str, Part | str], kind: str) -> Part:
    """Find a built-in name, `package.module:Name` or `./file.py:Name`.

    A value of `built_in` may itself be a `module:Name`, to put off a slow import.
    """
    target = built_in.get(name, name)
    if not isinstance(target, str):
        return target
    place, colon, attribute = target.rpartition(":")
    if not (colon and attribute.isidentifier()):
        if (file := place or target).endswith(".py"):
            raise SaltusError(f"say which {kind} in {file} is meant, as in {file}:Name")
        raise SaltusError(
            f"{unknown(kind, name, built_in)} (your own is ./file.py:Name or package.module:Name)"
        )
    try:
        module = _import_file(Path(place)) if place.endswith(".py") else importlib.import_module(place)
    except SaltusError:
        raise
    except Exception as error:
        is_missing = isinstance(error, ModuleNotFoundError) and error.name == place
        is_file = is_missing and any(file.stem == place for file in Path().glob("*.py"))
        hint = f"; a file here is named as ./{place}.py:{attribute}" if is_file else ""
        raise SaltusError(
            f"cannot import {place} for the {kind} {name!r}: {describe(error)}{hint}"
        ) from error
    if not callable(part := getattr(module, attribute, None)):
        defined = [
            key for key, value in vars(module).items() if getattr(value, "__module__", "") == module.__name__
        ]
        raise SaltusError(f"{place}: {unknown(kind, attribute, defined)}")
    return part


def name_of(part: Part) -> str:
    """The name under which `load` finds a class or function again."""
    module = sys.modules.get(getattr(part, "__module__", ""))
    if module is None or getattr(module, getattr(part, "__name__", ""), None) is not part:
        raise SaltusError(f"a recipe cannot name {part!r}; define it at the top level of a module")
    return f"{module.__name__}:{part.__name__}"


def anchor(name: str, folder: Path) -> str:
    """Make the file in a `./file.py:Name` absolute, reading it from `folder`. Other names stay."""
    place, _, attribute = name.rpartition(":")
    if not (place.endswith(".py") and attribute.isidentifier()):
        return name
    return f"{path_from(folder, place).resolve()}:{attribute}"


def path_from(folder: Path, given: str | Path) -> Path:
    """A path in a setting, read from `folder`. Refuses one that the system would."""
    try:
        path = folder / Path(given).expanduser()
    except (RuntimeError, ValueError):
        raise SaltusError(f"{str(given)!r:.80} starts with no known home folder; write it in full") from None
    name = str(path).encode(errors="replace")
    if (
        b"\0" in name
        or len(name) > 4000
        or any(len(part.encode(errors="replace")) > 255 for part in path.parts)
    ):
        raise SaltusError(f"{str(given)!r:.80} cannot name a file: it is too long, or has a null character")
    return path


def file_digest(name: object) -> str | None:
    """A hash of the file in a `./file.py:Name`, by which an edit shows. Other values have none."""
    path = Path(name.rpartition(":")[0]) if isinstance(name, str) else Path()
    if path.suffix != ".py" or not path.is_file():
        return None
    return f"{derive(path.read_bytes().splitlines()):08x}"


def _import_file(path: Path) -> ModuleType:
    path = path_from(Path(), path).resolve()
    if not path.is_file():
        raise SaltusError(f"there is no file {path}")
    name = f"saltus_part_{derive(path, path.read_bytes())}"  # An edited file is loaded anew.
    if name not in sys.modules:
        spec = importlib.util.spec_from_file_location(name, path)
        assert spec
        if str(path.parent) not in sys.path:
            sys.path.append(str(path.parent))  # As a script could, the file may import its neighbours.
        module = sys.modules[name] = importlib.util.module_from_spec(spec)
        try:
            exec(compile(path.read_bytes(), path, "exec"), vars(module))  # Bytecode on disk may be stale.
        except BaseException:
            del sys.modules[name]
            raise
    return sys.modules[name]


def parameters(part: Part, inputs: int = 0) -> dict[str, inspect.Parameter]:
    """The settings that a part declares after its first `inputs` parameters, which Saltus fills."""
    declared = list(inspect.signature(part).parameters.values())[inputs:]
    return {p.name: p for p in declared if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY)}


def settings(
    part: Part, given: Mapping[str, Any], *, inputs: int = 0, prefix: str = "", beside: Sequence[str] = ()
) -> dict[str, Any]:
    """Check `given` against the part's signature, and fill in the defaults.

    `prefix` goes before a setting's name in messages, as in `credit.`. A misspelt name may also be meant
    for one of the keys `beside` the settings.
    """
    declared = parameters(part, inputs)
    takes_any = any(p.kind is p.VAR_KEYWORD for p in inspect.signature(part).parameters.values())
    for key in given:
        if key not in declared and not takes_any:
            raise unknown("key", prefix + key, (prefix + name for name in [*declared, *beside]))
    hints = _type_hints(part)
    checked = dict(given)
    for key, parameter in declared.items():
        if key in given:
            checked[key] = check(given[key], hints.get(key, Any), prefix + key)
        elif parameter.default is not parameter.empty:
            checked[key] = parameter.default
        else:
            raise SaltusError(f"{prefix + key} has no default; give it with --set {prefix + key}=...")
    return checked


def near_miss(key: str, given: Iterable[str]) -> str | None:
    """The one of `given` that looks like `key` mistyped, if any does."""
    return next(iter(difflib.get_close_matches(key, list(given), n=1, cutoff=0.75)), None)


def _type_hints(part: Part) -> dict[str, Any]:
    try:
        return typing.get_type_hints(part.__init__ if inspect.isclass(part) else part, include_extras=True)
    except (NameError, TypeError):  # Names imported only for a type checker: such a part checks its own.
        return {}


def check(value: Any, annotation: Any, key: str) -> Any:
    """`value` as the annotated type, or an error that names `key`."""
    import pydantic  # A tenth of a second that `saltus --help` need not pay.

    if annotation is Any:
        return value
    try:
        adapter: pydantic.TypeAdapter[Any] = pydantic.TypeAdapter(annotation)
        checked = adapter.validate_python(value)
    except pydantic.PydanticSchemaGenerationError:  # A class of the user's own.
        return value
    except pydantic.ValidationError as error:
        raise refusal(key, value, error.errors()) from None
    if isinstance(checked, pydantic.SecretStr):
        credentials.remember(checked.get_secret_value())
    if isinstance(value, bool) and not isinstance(checked, bool):
        raise SaltusError(f"{key} = {value!r} will not do; it should be a number")
    if isinstance(checked, float) and not math.isfinite(checked):
        raise SaltusError(f"{key} = {value!r} will not do; it should be finite")
    return checked


def refusal(key: str, value: Any, faults: Sequence[Mapping[str, Any]]) -> SaltusError:
    """Pydantic's complaints about one value, in the words of somebody who writes TOML."""
    value = credentials.masked(value, key)
    # A list whose only entry is refused also counts as too short.
    messages = [fault["msg"] for fault in faults if fault["type"] != "too_short" or len(faults) == 1]
    reasons = " or ".join(dict.fromkeys(message.removeprefix("Input should be ") for message in messages))
    reasons = reasons.replace("a valid tuple", "a list, in square brackets").replace(
        "Tuple should have", "a list of"
    )
    if reasons.startswith("a valid string") and not isinstance(value, dict | list):
        reasons += f"; to give it as text, quote it twice, as in --set '{key}=\"{value}\"'"
    return SaltusError(f"{key} = {value!r} will not do; it should be {reasons}")


def parse_assignments(assignments: Iterable[str]) -> dict[str, Any]:
    """Read `key=value` strings. A value is TOML where it parses as such, and otherwise text."""
    parsed: dict[str, Any] = {}
    for assignment in assignments:
        key, equals, text = assignment.partition("=")
        if not (equals and key.strip()):
            raise SaltusError(f"--set takes key=value, not {credentials.masked(assignment)!r}")
        if re.search("[\ud800-\udfff]", assignment):
            raise SaltusError(
                f"--set {credentials.masked(assignment)!r:.80} is not UTF-8 text; type it again"
            )
        parsed[key.strip()] = parse_value(text)
    credentials.notice(parsed)
    return parsed


def parse_value(text: str) -> Any:
    import tomllib  # An environment's own Python, which also loads this module, may lack it.

    words = {"true": True, "false": False, "none": None}
    if text.lower() in words:
        return words[text.lower()]
    try:
        # Inside braces, a `#` in the text cannot pass for a comment.
        table = parse_toml(f"value = {{ is = {text} }}", f"the value {text!r:.40}")
    except tomllib.TOMLDecodeError:
        return text
    return table["value"]["is"] if list(table["value"]) == ["is"] and len(table) == 1 else text


def read_toml(path: Path) -> dict[str, Any]:
    import tomllib

    try:
        return parse_toml(path.read_text(encoding="utf-8-sig"), path)
    except UnicodeDecodeError:
        raise SaltusError(f"{path} is not UTF-8 text; save it as UTF-8") from None
    except tomllib.TOMLDecodeError as error:
        raise SaltusError(f"{path} is not valid TOML: {error}") from None


def parse_toml(text: str, place: object) -> dict[str, Any]:
    """As `tomllib.loads`, but refusing what is too deep to walk, or too large to compute with."""
    import tomllib

    too_deep = SaltusError(f"{place} is nested more than {DEPTH} levels deep; flatten it")
    too_long = SaltusError(f"{place} holds a number with hundreds of digits; shorten it, or quote it")
    try:
        table = tomllib.loads(text)
    except tomllib.TOMLDecodeError:
        raise
    except RecursionError:
        raise too_deep from None
    except ValueError:
        raise too_long from None
    level: list[Any] = [table]
    for _ in range(DEPTH):
        if any(isinstance(value, int) and value.bit_length() > 500 for value in level):
            raise too_long
        nested = (
            item.values() if isinstance(item, dict) else item
            for item in level
            if isinstance(item, dict | list)
        )
        if not (level := [value for values in nested for value in values]):
            return table
    raise too_deep


def flatten(table: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Each value of nested tables, with its dotted key."""
    for key, value in table.items():
        if isinstance(value, Mapping) and value:
            yield from flatten(value, f"{prefix}{key}.")
        else:
            yield prefix + key, value


def overlaid(below: Any, above: Any) -> Any:
    """Tables merge key by key, and all else is replaced."""
    if not (isinstance(below, dict) and isinstance(above, dict)):
        return above
    return below | {key: overlaid(below.get(key), value) for key, value in above.items()}
