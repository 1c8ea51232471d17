"""Structured output: replies in JSON that fill in a form, which is a pydantic model."""

from collections.abc import Iterable
from typing import Annotated, Any, Literal, TypeVar

from pydantic import BaseModel, Field, StringConstraints, ValidationError, create_model

from saltus.engine.chat.template import split_reasoning

Form = TypeVar("Form", bound=BaseModel)
Text = Annotated[str, StringConstraints(strip_whitespace=True, min_length=1)]


def form(name: str, **fields: Any) -> type[BaseModel]:
    """Make a form at run time, for fields whose options are not known in advance."""
    return create_model(name, **fields)


def one_of(names: Iterable[str]) -> Any:
    """Return the type of a field that takes one of these names."""
    return Literal[tuple(names)]


def some(kind: Any, most: int) -> Any:
    """Return the type of a field that lists from one to `most` values."""
    return Annotated[list[kind], Field(min_length=1, max_length=most)]


def schema_of(form: type[BaseModel], text_chars: int) -> dict[str, Any]:
    """Return the form's JSON schema. Strings get a maximum length, or a small model may never end them."""

    def bounded(part: Any) -> Any:
        if isinstance(part, list):
            return list(map(bounded, part))
        if not isinstance(part, dict):
            return part
        limits: Any = {"string": {"maxLength": text_chars}, "object": {"additionalProperties": False}}
        free = isinstance(part.get("type"), str) and not part.keys() & {"enum", "const"}
        kept = {key: bounded(value) for key, value in part.items() if key != "title"}
        return (limits.get(part["type"], {}) if free else {}) | kept

    return bounded(form.model_json_schema())


def read_form(reply: str, form: type[Form]) -> Form | str:
    """Return the parsed form, or an error message. Reasoning, fences and prose may surround the JSON."""
    text = split_reasoning(reply)[1]
    try:
        return form.model_validate_json(text[text.find("{") : text.rfind("}") + 1].encode(errors="replace"))
    except ValidationError as error:
        fault = error.errors()[0]
        return f"{'.'.join(map(str, fault['loc'])) or 'the reply'}: {fault['msg']}"
