"""Helpers that the adapters of third-party games share."""

import re
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from unittest.mock import patch

from saltus.envs import worker
from saltus.envs.contract import Split
from saltus.errors import SaltusError, describe
from saltus.records import Task

FIRST_SEEDS = {"train": 0, "validation": 10**8, "test": 2 * 10**8}
FOLDS = {"train": "train", "validation": "dev", "test": "test"}
"""The names that many packages give to the splits."""


def at_least_one(**settings: int | None) -> None:
    """Refuse a setting below 1. Adapters may run without pydantic, so annotations cannot carry bounds."""
    for name, value in settings.items():
        if value is not None and value < 1:
            raise SaltusError(f"env.{name} must be at least 1, not {value}")


def in_own_process() -> bool:
    return worker.Worker.serves_this_process


def seeded(split: Split, count: int = 10_000) -> list[Task]:
    """Make tasks that are seeds of the game's generator. No seed is in two splits."""
    return [Task(f"{split}-{number}", {"seed": FIRST_SEEDS[split] + number}) for number in range(count)]


def command_in(action: str) -> str:
    """Normalise an action's first line to the form in which text games list their commands."""
    return " ".join(action.strip().partition("\n")[0].lower().split()).rstrip(".")


def without(commands: Collection[str], hide: Collection[str]) -> list[str]:
    return [c for c in commands if not any(f"{c} ".startswith(f"{verb} ") for verb in hide)]


def offered(commands: Collection[str], hide: Collection[str]) -> list[str]:
    """Sort the commands that are not hidden, since games shuffle them. If all would be hidden, none is."""
    return sorted(set(without(commands, hide) or commands))


def next_on(path: Sequence[str], played: Sequence[str]) -> str:
    """Return the first command of a winning path that is still to play. It does not undo other moves."""
    left = list(path)
    for command in played:
        if left and command == command_in(left[0]):
            del left[0]
    return left[0] if left else "look around"


@contextmanager
def making(game: str, *faults: type[Exception]) -> Iterator[None]:
    """Report these exceptions, as from an unknown option or a missing package, as errors in the settings."""
    try:
        yield
    except faults as error:
        raise SaltusError(f"cannot make env.game {game!r}: {describe(error)}") from error


@contextmanager
def no_downloads() -> Iterator[None]:
    """Disable NLTK's downloader, which word games call even if they have their data."""
    try:
        with patch("nltk.download"):
            yield
    except LookupError as error:
        if not (wanted := re.search(r"nltk\.download\('(\w+)'\)", str(error))):
            raise
        raise SaltusError(f"this game needs NLTK data; run python -m nltk.downloader {wanted[1]}") from None
