"""The `Tool` record, and the conversion of a typed Python function to one."""

import inspect
from collections.abc import Callable, Mapping
from functools import partial
from typing import Annotated, Any, NamedTuple

import docstring_parser
import pydantic
from pydantic.json_schema import GenerateJsonSchema

from saltus.errors import SaltusError, describe


class Tool(NamedTuple):
    name: str
    description: str
    parameters: Mapping[str, Any]
    """The JSON schema of the arguments."""
    bind: Callable[[dict[str, Any]], Callable[[], Any]]
    """This function binds arguments into a plain or `async` call, or raises `TypeError` for bad ones."""

    @property
    def schema(self) -> dict[str, Any]:
        function = {"name": self.name, "description": self.description, "parameters": self.parameters}
        return {"type": "function", "function": function}


class ToolError(Exception):
    """A failure that a tool reports itself. The model is shown its message unchanged."""


class _Untitled(GenerateJsonSchema):
    """Leaves titles out of a schema, since they would repeat the names in every prompt."""

    def field_title_should_be_set(self, schema: Any) -> bool:
        return False


def from_function(function: Callable[..., Any]) -> Tool:
    named = getattr(function, "func", function)  # Inside a `partial`, whose arguments the model may not set.
    name, fixed = named.__name__, getattr(function, "keywords", {})
    if not name.isidentifier():
        raise SaltusError("a tool needs a name; write it with def, not lambda")
    doc = docstring_parser.parse(inspect.getdoc(named) or "")
    notes = {parameter.arg_name: parameter.description for parameter in doc.params}
    declared = [
        p for p in inspect.signature(function, eval_str=True).parameters.values() if p.name not in fixed
    ]
    for p in declared:
        if p.annotation is p.empty or p.kind not in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY):
            raise SaltusError(
                f"the tool {name} takes {p}; give each parameter a name and a type, as in id: str"
            )
    # Under aliases, since pydantic keeps names such as `json` and `copy` for itself.
    fields: dict[str, Any] = {f"p_{p.name}": _field(p, notes.get(p.name)) for p in declared}
    try:
        model = pydantic.create_model(name, __config__=pydantic.ConfigDict(extra="forbid"), **fields)
        schema = model.model_json_schema(schema_generator=_Untitled)
    except pydantic.PydanticUserError as error:
        raise SaltusError(
            f"the tool {name} takes a type that JSON cannot hold: {describe(error):.150}"
        ) from None

    def bind(arguments: dict[str, Any]) -> Callable[[], Any]:
        try:
            checked = model.model_validate(arguments)
        except pydantic.ValidationError as error:
            raise TypeError(complaints(error)) from None
        return partial(function, **{key.removeprefix("p_"): value for key, value in checked})

    parameters = {key: value for key, value in schema.items() if key not in ("title", "additionalProperties")}
    return Tool(name, (doc.description or "").strip(), parameters, bind)


def _field(parameter: inspect.Parameter, note: str | None) -> tuple[Any, Any]:
    default = ... if parameter.default is parameter.empty else parameter.default
    field = pydantic.Field(alias=parameter.name, **({"description": note} if note else {}))  # type: ignore[call-overload]
    return Annotated[parameter.annotation, field], default


def from_schema(schema: Mapping[str, Any], function: Callable[..., Any], run: Callable[..., str]) -> Tool:
    """Make a tool from a benchmark's own schema. `run` makes the call, and formats the result."""

    def bind(arguments: dict[str, Any]) -> Callable[[], Any]:
        inspect.signature(function).bind(**arguments)
        return partial(run, partial(function, **arguments))

    return Tool(schema["name"], schema["description"], schema["parameters"], bind)


def complaints(error: pydantic.ValidationError) -> str:
    """Format validation errors on one line, without the values, which may be long or secret."""
    return "; ".join(f"{'.'.join(map(str, fault['loc']))}: {fault['msg']}" for fault in error.errors())
