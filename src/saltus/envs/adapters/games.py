"""What the adapters of third-party games share."""

import hashlib
from collections.abc import Collection, Sequence

from saltus.errors import SaltusError


def at_least_one(**settings: int | None) -> None:
    """Adapters run in Pythons without pydantic, so their annotations cannot carry bounds."""
    for name, value in settings.items():
        if value is not None and value < 1:
            raise SaltusError(f"env.{name} must be at least 1, not {value}")


def key_of(*parts: object) -> str:
    """A short state key."""
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:16]


def command_in(action: str) -> str:
    """The first line, in the form in which text games list their commands."""
    return " ".join(action.strip().partition("\n")[0].lower().split()).rstrip(".")


def without(commands: Collection[str], hide: Collection[str]) -> list[str]:
    return [c for c in commands if not any(f"{c} ".startswith(f"{verb} ") for verb in hide)]


def offered(commands: Collection[str], hide: Collection[str]) -> list[str]:
    """Sorted, since games shuffle them. If all would be hidden, none is."""
    return sorted(set(without(commands, hide) or commands))


class Walkthrough:
    """A winning list of commands, and how far the player has followed it."""

    def __init__(self, commands: Sequence[str]) -> None:
        self.left = list(commands)

    def saw(self, command: str) -> None:
        if self.left and command == command_in(self.left[0]):
            del self.left[0]

    def next(self) -> str:
        return self.left[0] if self.left else "look around"
