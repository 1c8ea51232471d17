"""Converts a log's values to ids, flags and rewards, with errors that give the path to a bad value."""

import json
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from typing import Any, TypeVar

from saltus.errors import SaltusError

T = TypeVar("T")

_YES = {"true", "yes", "pass", "passed", "success", "correct", "resolved"}
_NO = {"false", "no", "fail", "failed", "failure", "incorrect", "unresolved"}
_GRADES = {"C": 1.0, "P": 0.5, "I": 0.0, "N": 0.0}  # Correct, partial, incorrect, no answer.
_OUTCOME_KEYS = ["reward", "value", "score"]
_BLANK = {"", "null", "none", "na", "n/a", "#n/a"}
_DECIMAL_COMMA = re.compile(r"[-+]?\d+,\d+([eE][-+]?\d+)?")
_THOUSANDS = re.compile(r"[-+]?[1-9]\d{0,2},\d{3}")


class Malformed(Exception):
    """A bad value in a record, with the path to it, such as `steps[2].reward`."""

    def __init__(self, problem: str, path: str = "") -> None:
        super().__init__(f"{path.removeprefix('.') or 'the record'} {problem}")
        self.problem, self.path = problem, path

    def within(self, outer: str) -> "Malformed":
        return Malformed(self.problem, outer + self.path)


@contextmanager
def located(place: str) -> Iterator[None]:
    """Turn a `Malformed` into a user's error that names the file and the record."""
    try:
        yield
    except Malformed as fault:
        raise SaltusError(f"{place}: {fault}") from None


@contextmanager
def inside(path: str) -> Iterator[None]:
    """Prefix the path of a `Malformed` with the name of the enclosing field."""
    try:
        yield
    except Malformed as fault:
        raise fault.within(f".{path}") from None


def each(items: Iterable[Any], reader: Callable[[Any], T]) -> list[T]:
    """Convert the items of a list. An error names the item's index."""
    converted: list[T] = []
    for item in items:
        try:
            converted.append(reader(item))
        except Malformed as fault:
            raise fault.within(f"[{len(converted)}]") from None
    return converted


def expected(what: str, value: Any) -> Malformed:
    return Malformed(f"should be {what}, not {json.dumps(value):.60}")


def as_object(value: Any) -> dict[str, Any]:
    if not isinstance(value, dict):
        raise expected("a JSON object", value)
    return value


def as_list(value: Any) -> list[Any]:
    if not isinstance(value, list):
        raise expected("a list", value)
    return value


def as_string(value: Any) -> str:
    """Return text as it is, None as empty text, and any other value as JSON."""
    if value is None:
        return ""
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def as_integer(value: Any) -> int:
    if type(value) is int or (type(value) is float and value.is_integer()):
        return int(value)
    raise expected("a whole number", value)


def as_name(value: Any) -> str:
    """Convert an id to text, so that 7, 7.0 and "7" are the same."""
    if type(value) is str:
        return value
    with suppress(Malformed):
        return str(as_integer(value))
    raise expected("text or a whole number", value)


def as_id(value: Any) -> str:
    """Convert an id that may have been through a spreadsheet, which pads it, or writes 7 as "7.0"."""
    name = as_name(value).strip()
    if not name:
        raise Malformed("is empty; fill it in")
    return name.removesuffix(".0") if re.fullmatch(r"\d+\.0", name) else name


def is_blank(value: Any) -> bool:
    return value is None or (isinstance(value, str) and value.strip().lower() in _BLANK)


def as_flag(value: Any) -> bool | None:
    """Read a yes or a no, or return None if the value is neither."""
    number = outcome_or_none(value)
    return bool(number) if number in (0, 1) else None


def outcome_or_none(value: Any) -> float | None:
    with suppress(Malformed):
        return as_outcome(value)
    return None


def as_outcome(value: Any) -> float | None:
    """Convert a number, boolean, word or letter grade to a reward. None means that it is missing."""
    if isinstance(value, dict):
        return _nested_outcome(value)
    if is_blank(value):
        return None
    number = value
    if isinstance(value, str):
        text = value.strip().replace("\N{MINUS SIGN}", "-")
        if text in _GRADES:
            return _GRADES[text]
        if text.lower() in _YES | _NO:
            return float(text.lower() in _YES)
        if _THOUSANDS.fullmatch(text):
            raise Malformed(f'is "{text}", where the comma may mark thousands or decimals; write a point')
        number = text.replace(",", ".") if _DECIMAL_COMMA.fullmatch(text) else text
    with suppress(TypeError, ValueError, OverflowError):
        return float(number)
    raise expected("a number, true or false, or a grade C, P, I or N", value)


def outcome_keys(value: dict[str, Any]) -> list[str]:
    """List the keys of an object that may hold its outcome."""
    return [name for name in _OUTCOME_KEYS if name in value][:1] or list(value)


def _nested_outcome(value: dict[str, Any]) -> float | None:
    names = outcome_keys(value)
    if len(names) > 1:
        raise Malformed(f"holds several outcomes ({', '.join(names):.100}); choose one with --reward-field")
    if not names:
        return None
    with inside(names[0]):
        return as_outcome(value[names[0]])
