"""Converting the text of a tool's argument to the type that its JSON schema gives."""

import ast
import json
import warnings
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any

_WORDS = {"true": True, "false": False, "null": None, "none": None}
_MAX_SCHEMAS = 200
"""A bound on the search, since a schema may refer to itself."""

warnings.filterwarnings("ignore", module="<argument>")  # Such as an invalid escape in a string.


def typed(text: str, name: str, parameters: Any) -> Any:
    """Parse the value of the parameter `name`, which may be written as JSON or as a Python literal.

    Text stays text wherever the schema allows it, except for the words that stand for null.
    """
    declared = [
        _entry(_entry(schema, "properties"), name) for schema in _alternatives(parameters, parameters)
    ]
    schemas = [schema for option in declared for schema in _alternatives(option, parameters)]
    enum = [value for schema in schemas for value in _enum_values(schema)]
    types = {kind for schema in schemas if not _enum_values(schema) for kind in _types(schema)}
    if text in enum:
        return text
    if text.strip() in ("None", "null") and ("null" in types or None in enum):
        return None
    if "string" in types or (enum and not types and all(isinstance(value, str) for value in enum)):
        return text
    value = _literal(text, as_python=bool(types or enum))
    is_whole = (
        isinstance(value, float) and value.is_integer() and "integer" in types and "number" not in types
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
    """List a schema, and all that it refers to or combines."""
    schemas = [schema]
    for current in schemas:
        if len(schemas) > _MAX_SCHEMAS:
            break
        if isinstance(reference := _entry(current, "$ref"), str):
            target = root
            for key in reference.split("/")[1:]:
                target = _entry(target, key)
            schemas.append(target)
        for key in ("anyOf", "oneOf", "allOf"):
            schemas += _items(_entry(current, key))
    return schemas


def _types(schema: Any) -> Iterator[str]:
    kind = _entry(schema, "type")
    yield from (name for name in (kind, *_items(kind)) if isinstance(name, str))
    if _entry(schema, "nullable") is True:
        yield "null"


def _enum_values(schema: Any) -> list[Any]:
    return [schema["const"]] if _entry(schema, "const") is not None else _items(_entry(schema, "enum"))


def _items(value: Any) -> list[Any]:
    return list(value) if isinstance(value, list | tuple) else []


def _entry(schema: Any, key: str) -> Any:
    """Read a key of a schema, which may be `true` or anything else that a client sends."""
    return schema.get(key) if isinstance(schema, Mapping) else None
