"""Options that several commands share."""

from typing import Annotated, Any

from cyclopts import Parameter

from saltus import credentials
from saltus.errors import SaltusError
from saltus.parts import parse_value

Assignments = Annotated[tuple[str, ...], Parameter(name="--set", negative=(), json_list=False)]
Flag = Annotated[bool, Parameter(negative=())]
AsJson = Annotated[Flag, Parameter(name="--json")]
TrustCode = Annotated[
    Flag, Parameter(help="Let a run import or start code from outside Saltus and the current folder.")
]
Repeated = Annotated[tuple[str, ...], Parameter(negative=(), json_list=False)]


def names(text: str) -> list[str]:
    """Split a list that is written with commas."""
    return [name.strip() for name in text.split(",") if name.strip()]


def variations(assignments: tuple[str, ...]) -> dict[str, list[Any]]:
    """Read `key=value,value` strings."""
    grid: dict[str, list[Any]] = {}
    for assignment in assignments:
        key, equals, text = assignment.partition("=")
        if not (equals and text):
            raise SaltusError(f"--vary takes key=value,value,... and not {assignment!r}")
        values = parse_value(f"[{text}]")  # As TOML, a value may itself hold commas.
        grid.setdefault(key.strip(), []).extend(
            values if isinstance(values, list) else map(parse_value, names(text))
        )
    for key in (key for key, values in grid.items() if credentials.masked(values, key) != values):
        raise SaltusError(f"--vary {key} holds a secret, and its values would be shown; give it with --set")
    return grid


def conditions(assignments: tuple[str, ...]) -> dict[str, str]:
    """Read the `key=value` strings of --where. Values stay text."""
    wanted: dict[str, str] = {}
    for assignment in assignments:
        key, equals, value = assignment.partition("=")
        if not (equals and key.strip()) or key.strip() in wanted:
            raise SaltusError(f"--where takes key=value, once for each key, and not {assignment!r}")
        wanted[key.strip()] = value
    return wanted
