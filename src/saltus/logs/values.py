"""Ids, flags and outcomes, however a log spells them."""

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
_MINUS = "\N{MINUS SIGN}"
_BLANK = {"", "null", "none", "na", "n/a", "#n/a"}
_DECIMAL_COMMA = re.compile(r"[-+]?\d+,\d+([eE][-+]?\d+)?")
_THOUSANDS = re.compile(r"[-+]?[1-9]\d{0,2},\d{3}")


class Malformed(Exception):
    """A value that will not do, and the path to it, as in `steps[2].reward`."""

    def __init__(self, problem: str, path: str = "") -> None:
        super().__init__(f"{path.removeprefix('.') or 'the record'} {problem}")
        self.problem, self.path = problem, path

    def within(self, outer: str) -> "Malformed":
        return Malformed(self.problem, outer + self.path)


@contextmanager
def located(place: str) -> Iterator[None]:
    """Turn a fault into the user's error, with the file and record."""
    try:
        yield
    except Malformed as fault:
        raise SaltusError(f"{place}: {fault}") from None


@contextmanager
def inside(path: str) -> Iterator[None]:
    """Put the name of a field before the path of a fault."""
    try:
        yield
    except Malformed as fault:
        raise fault.within(f".{path}") from None


def each(items: Iterable[Any], reader: Callable[[Any], T]) -> list[T]:
    """Convert the items of a list. A fault names the item's place."""
    found: list[T] = []
    for item in items:
        try:
            found.append(reader(item))
        except Malformed as fault:
            raise fault.within(f"[{len(found)}]") from None
    return found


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
    """Text as it is, nothing as empty text, and any other value as JSON."""
    if value is None:
        return ""
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def as_integer(value: Any) -> int:
    if type(value) is int or (type(value) is float and value.is_integer()):
        return int(value)
    raise expected("a whole number", value)


def as_name(value: Any) -> str:
    """7, 7.0 and "7" name the same thing."""
    if type(value) is str:
        return value
    with suppress(Malformed):
        return str(as_integer(value))
    raise expected("text or a whole number", value)


def as_id(value: Any) -> str:
    """A name that may have been through a spreadsheet, which pads it, or writes 7 as 7.0."""
    name = as_name(value).strip()
    if not name:
        raise Malformed("is empty; fill it in")
    return name.removesuffix(".0") if re.fullmatch(r"\d+\.0", name) else name


def is_blank(value: Any) -> bool:
    return value is None or (isinstance(value, str) and value.strip().lower() in _BLANK)


def as_flag(value: Any) -> bool | None:
    """None if the value is neither a yes nor a no."""
    with suppress(Malformed):
        if (number := as_outcome(value)) in (0, 1):
            return bool(number)
    return None


def as_outcome(value: Any) -> float | None:
    """A number, boolean, word or letter grade as a reward. None stands for a missing one."""
    if isinstance(value, dict):
        return _nested_outcome(value)
    if is_blank(value):
        return None
    with suppress(TypeError, ValueError, OverflowError):
        return float(value)
    if isinstance(value, str):
        text = value.strip()
        if text.startswith(_MINUS):
            return as_outcome("-" + text.lstrip(_MINUS))
        if text in _GRADES:
            return _GRADES[text]
        if text.lower() in _YES | _NO:
            return float(text.lower() in _YES)
        if _THOUSANDS.fullmatch(text):
            raise Malformed(f'is "{text}", where the comma may mark thousands or decimals; write a point')
        if _DECIMAL_COMMA.fullmatch(text):
            return float(text.replace(",", "."))
    raise expected("a number, true or false, or a grade C, P, I or N", value)


def outcome_keys(value: dict[str, Any]) -> list[str]:
    """The keys of an object under which its outcome may lie."""
    return [name for name in _OUTCOME_KEYS if name in value][:1] or list(value)


def _nested_outcome(value: dict[str, Any]) -> float | None:
    names = outcome_keys(value)
    if len(names) > 1:
        raise Malformed(f"holds several outcomes ({', '.join(names):.100}); choose one with --reward-field")
    if not names:
        return None
    with inside(names[0]):
        return as_outcome(value[names[0]])
