"""From the text of an argument to a value of the type that its tool's schema gives."""

import ast
import json
import warnings
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any

_WORDS = {"true": True, "false": False, "null": None, "none": None}
_MOST_SCHEMAS = 200
"""A schema may refer to itself."""

warnings.filterwarnings("ignore", module="<argument>")  # Such as an invalid escape in a string.


def typed(text: str, name: str, parameters: Any) -> Any:
    """The value of the parameter `name`, which may be written as JSON or as Python writes it.

    Text stays text wherever the schema allows it, except for the words that stand for null.
    """
    declared = [
        _entry(_entry(schema, "properties"), name) for schema in _alternatives(parameters, parameters)
    ]
    schemas = [schema for one in declared for schema in _alternatives(one, parameters)]
    listed = [value for schema in schemas for value in _listed(schema)]
    kinds = {kind for schema in schemas if not _listed(schema) for kind in _kinds(schema)}
    if text in listed:
        return text
    if text.strip() in ("None", "null") and ("null" in kinds or None in listed):
        return None
    if "string" in kinds or (listed and not kinds and all(isinstance(value, str) for value in listed)):
        return text
    value = _literal(text, as_python=bool(kinds or listed))
    is_whole = (
        isinstance(value, float) and value.is_integer() and "integer" in kinds and "number" not in kinds
    )
    return int(value) if is_whole else value


def _literal(text: str, as_python: bool) -> Any:
    with suppress(ValueError):
        return json.loads(text.lower() if text in ("True", "False") else text)
    if as_python:
        if (word := text.strip().lower()) in _WORDS:
            return _WORDS[word]
        with suppress(ValueError, TypeError, SyntaxError, MemoryError, SystemError):
            return json.loads(json.dumps(ast.literal_eval(ast.parse(text.strip(), "<argument>", "eval"))))
    return text


def _alternatives(schema: Any, root: Any) -> list[Any]:
    """A schema, and all that it refers to or combines."""
    schemas = [schema]
    for one in schemas:
        if len(schemas) > _MOST_SCHEMAS:
            break
        if isinstance(reference := _entry(one, "$ref"), str):
            target = root
            for key in reference.split("/")[1:]:
                target = _entry(target, key)
            schemas.append(target)
        for key in ("anyOf", "oneOf", "allOf"):
            schemas += _items(_entry(one, key))
    return schemas


def _kinds(schema: Any) -> Iterator[str]:
    kind = _entry(schema, "type")
    yield from (name for name in (kind, *_items(kind)) if isinstance(name, str))
    if _entry(schema, "nullable") is True:
        yield "null"


def _listed(schema: Any) -> list[Any]:
    return [schema["const"]] if _entry(schema, "const") is not None else _items(_entry(schema, "enum"))


def _items(value: Any) -> list[Any]:
    return list(value) if isinstance(value, list | tuple) else []


def _entry(schema: Any, key: str) -> Any:
    """A schema may be `true`, and a client may send anything for one."""
    return schema.get(key) if isinstance(schema, Mapping) else None
