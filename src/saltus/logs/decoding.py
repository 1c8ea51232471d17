"""From JSON objects to records, checking each field."""

import base64
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import MISSING
from functools import lru_cache
from typing import Any, TypeVar, get_args

from saltus.logs.encoding import VERSION, VERSION_KEY, Row, defaults
from saltus.logs.values import Malformed, as_integer, as_list, as_name, as_object, as_outcome, each, expected
from saltus.records import (
    COPIED,
    DEMONSTRATED,
    FORCED,
    SAMPLED,
    Call,
    Content,
    Ending,
    Episode,
    Ids,
    Image,
    Parent,
    Step,
)

T = TypeVar("T")
Reader = Callable[[Any], Any]


def decode(row: Any, unknown: set[str]) -> Episode:
    """The episode in a parsed line. Keys that no record has are added to `unknown`."""
    earlier: list[Ids] = []  # The prompt and reply of each call so far.

    def record(kind: type[T], readers: Mapping[str, Reader], value: Any) -> T:
        unknown.update(as_object(value).keys() - readers.keys())
        given = {}
        for name, default in defaults(kind).items():  # type: ignore[arg-type]
            if value.get(name) is not None:
                try:
                    given[name] = readers[name](value[name])
                except Malformed as fault:
                    raise fault.within(f".{name}") from None
            elif default is MISSING:
                raise Malformed("is null" if name in value else "is missing", f".{name}")
        return kind(**given)

    def call(value: Any) -> Call:
        found = record(Call, call_readers, value)
        by_token = (found.origins, found.logprobs or found.reply, *found.signals.values())
        if any(len(values) != len(found.reply) for values in by_token):
            raise Malformed(
                "should have one of its origins, and of any logprobs or signals, for each id of its reply"
            )
        earlier.append(found.prompt + found.reply)
        return found

    call_readers = {**_CALL, "prompt": lambda value: _prompt(value, earlier)}
    step_readers = {**_STEP, "calls": _list_of(call)}
    readers = {
        **_EPISODE,
        "steps": _list_of(lambda value: record(Step, step_readers, value)),
        "parent": lambda value: record(Parent, _PARENT, value),
    }
    check_newer(as_object(row))
    if type(version := row.get(VERSION_KEY, VERSION)) not in (int, float) or not version >= 1:
        raise expected("a whole number from 1", version).within(VERSION_KEY)
    return record(Episode, readers, {key: value for key, value in row.items() if key != VERSION_KEY})


def check_newer(row: Row) -> None:
    if isinstance(version := row.get(VERSION_KEY), int | float) and version > VERSION:
        raise Malformed(
            f"has format version {version}, and this Saltus reads up to {VERSION}; upgrade Saltus"
        )


def _text(value: Any) -> str:
    if type(value) is not str:
        raise expected("text", value)
    return value


def _list_of(reader: Reader) -> Reader:
    return lambda value: tuple(each(as_list(value), reader))


def _one_of(*allowed: str) -> Reader:
    def read(value: Any) -> Any:
        if value not in allowed:
            raise expected(f"one of {', '.join(allowed)}", value)
        return value

    return read


def _number(value: Any) -> float:
    """Text will do too: JSON has no other way to say "NaN"."""
    with suppress(TypeError, ValueError, OverflowError):
        return float(value)
    raise expected("a number", value)


def _flag(value: Any) -> bool:
    if value not in (True, False):  # 1 and 0 pass.
        raise expected("true or false", value)
    return bool(value)


def _ids(value: Any) -> Ids:
    if not set(map(type, as_list(value))) <= {int}:
        raise expected("a list of token ids", value)
    return tuple(value)


def _prompt(value: Any, earlier: list[Ids]) -> Ids:
    if not isinstance(value, dict):
        return _ids(value)
    if value.keys() != {"call", "prefix", "ids"}:
        raise expected("a list of ids, or an object with call, prefix and ids", value)
    call, prefix = as_integer(value["call"]), as_integer(value["prefix"])
    if not (0 <= call < len(earlier) and 0 <= prefix <= len(earlier[call])):
        raise Malformed(f"starts with {prefix} ids of call {call}, which the episode does not have by then")
    return earlier[call][:prefix] + _ids(value["ids"])


def _origins(value: Any) -> str:
    letters = SAMPLED + DEMONSTRATED + FORCED + COPIED
    if _text(value).strip(letters):
        raise expected(f"made of the letters {letters}", value)
    return value


def _named(reader: Reader) -> Reader:
    return lambda value: {name: reader(item) for name, item in as_object(value).items()}


def _content(value: Any) -> Content:
    if not isinstance(value, str | list):
        raise expected("text, or a list of texts and images", value)
    return value if isinstance(value, str) else _list_of(_part)(value)


def _part(value: Any) -> str | Image:
    if isinstance(value, str):
        return value
    with suppress(KeyError, TypeError, ValueError):
        return _image(value["image"], _text(value.get("media_type", Image.media_type)))
    raise expected('text or {"image": base64}', value)


@lru_cache(maxsize=128)  # So that the episodes of a group share their images in memory too.
def _image(encoded: str, media_type: str) -> Image:
    return Image(base64.b64decode(encoded, validate=True), media_type)


_CALL: dict[str, Reader] = {
    "reply": _ids,
    "origins": _origins,
    "logprobs": _list_of(_number),
    "text": _text,
    "temperature": _number,
    "choices": _list_of(_ids),
    "cut_off": _flag,
    "role": _text,
    "adapter": _text,
    "version": as_integer,
    "signals": _named(_list_of(_number)),
}
_STEP: dict[str, Reader] = {
    "observation": _content,
    "action": as_name,
    "reward": as_outcome,
    "state": as_name,
    "valid": _flag,
    "actor": as_name,
    "signals": _named(_number),
    "advantage": _number,
    "thought": _text,
    "tools": _list_of(as_object),
}
_PARENT: dict[str, Reader] = {
    "episode": as_name,
    "kind": _one_of("fork", "delegation", "chain"),
    "step": as_integer,
    "call": as_integer,
    "token": as_integer,
}
_EPISODE: dict[str, Reader] = {
    "task_id": as_name,
    "final_observation": _content,
    "final_state": as_name,
    "id": as_name,
    "group": as_name,
    "seed": as_integer,
    "success": _flag,
    "ending": _one_of(*get_args(Ending)),
    "error": _text,
    "system": _text,
    "tokenizer": _text,
    "metadata": as_object,
}
