"""The base of every table in a recipe."""

import inspect
import json
from pathlib import Path
from typing import Any, TypeVar

from pydantic import BaseModel, ConfigDict, TypeAdapter, ValidationInfo, field_validator
from pydantic_core import PydanticCustomError

from saltus.errors import SaltusError, check_format, describe


class Config(BaseModel):
    """Settings that refuse unknown keys and cannot change."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)

    @field_validator("*", mode="before")
    @classmethod
    def _true_is_not_one(cls, value: Any, info: ValidationInfo) -> Any:
        if isinstance(value, bool) and cls.model_fields[info.field_name or ""].annotation not in (
            bool,
            bool | None,
        ):
            raise PydanticCustomError("not_a_switch", "something other than true or false")
        return value


T = TypeVar("T")


def read_versioned(path: Path, kind: type[T], remedy: str) -> T:
    """A JSON file as a table or a dataclass, whose `format` must be no later than the default."""
    try:
        saved = json.loads(path.read_bytes())
        check_format(path, saved["format"], inspect.signature(kind).parameters["format"].default)
        return TypeAdapter(kind).validate_python(saved)
    except (ValueError, TypeError, KeyError) as error:
        raise SaltusError(f"{path} is damaged ({describe(error):.200}); {remedy}") from None
