"""A recipe on disk holds no secret: in its place is `${env:NAME}`, which an environment variable fills."""

import itertools
import os
import re
from collections import defaultdict
from collections.abc import Callable, Container, Mapping
from pathlib import Path
from typing import Any

from saltus import credentials
from saltus.credentials import REFERENCE
from saltus.errors import SaltusError
from saltus.parts import flatten

_templates: dict[tuple[str, str], str] = {}
"""How a setting was written before it was filled, by its own name and its filled value."""
_held: dict[Path, dict[str, str]] = defaultdict(dict)
"""The variables that each run written by this process needs, so that the process can open it again."""


def variable_for(key: str) -> str:
    """The name under which a run asks for the secret that this setting had."""
    return "SALTUS_" + re.sub(r"[^A-Za-z0-9]+", "_", key).upper()


def filled(
    tables: Mapping[str, Any], folder: Path | None, skipped: Container[str] = (), insist: bool = True
) -> dict[str, Any]:
    """The tables of a recipe in `folder`, with the value of each variable that they name.

    The `skipped` keys stay as they are. So does an unset variable, unless it is to `insist` on all.
    """
    in_memory = _held.get(folder.resolve(), {}) if folder else {}
    barred = {name for key, names in named_in(tables).items() if key in skipped for name in names}

    def fill(key: str, template: str) -> str:
        def value_of(reference: re.Match[str]) -> str:
            name = reference[1]
            if name not in barred and (value := os.environ.get(name) or in_memory.get(name)):
                credentials.remember(value)
                return value
            if insist:
                raise missing(key, name)
            return reference[0]

        if (text := REFERENCE.sub(value_of, template)) != template:
            _templates[key.rpartition(".")[2], text] = template
        return text

    return _each_text(tables, fill)


def missing(key: str, name: str) -> SaltusError:
    return SaltusError(
        f"{key} needs a secret, which is never saved with a run; set the environment variable {name} to it, "
        f"or give the whole setting with --set {key}=..."
    )


def for_disk(tables: Mapping[str, Any], folder: Path | None = None) -> dict[str, Any]:
    """The tables, with a variable's name in the place of each secret. They are to be saved in `folder`."""
    named: dict[str, str] = {}

    def reference(key: str, secret: str, is_whole: bool) -> str:
        stem = variable_for(key) + ("" if is_whole else "_PART")
        names = itertools.chain([stem], (f"{stem}_{number}" for number in itertools.count(2)))
        return f"${{env:{next(name for name in names if named.setdefault(name, secret) == secret)}}}"

    written = _each_text(tables, lambda key, text: _templates.get((key.rpartition(".")[2], text), text))
    written = credentials.replaced(written, reference)
    if folder:
        _held[folder.resolve()] |= named
    return written


def comparable(tables: Mapping[str, Any]) -> dict[str, Any]:
    """With all secrets alike, since a run may go on with a new key."""
    return _each_text(for_disk(tables), lambda _, text: REFERENCE.sub(credentials.MARK, text))


def named_in(tables: Mapping[str, Any]) -> dict[str, list[str]]:
    """The variables that each setting names, if any."""
    return {key: names for key, value in flatten(tables) if (names := REFERENCE.findall(str(value)))}


def borrowed(tables: Mapping[str, Any]) -> dict[str, str]:
    """The settings that name a variable not meant for them alone. A stranger's run could steal it so."""
    return {
        key: name
        for key, names in named_in(tables).items()
        for name in names
        if not re.fullmatch(rf"{variable_for(key)}(_\w+)?", name)
    }


def _each_text(value: Any, change: Callable[[str, str], str], key: str = "") -> Any:
    if isinstance(value, Mapping):
        return {name: _each_text(item, change, f"{key}.{name}".lstrip(".")) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return type(value)(_each_text(item, change, key) for item in value)
    return change(key, value) if isinstance(value, str) else value
