"""The schema of a `support` task, and the record of an episode that checks and reward functions are given."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Annotated, Any

import pydantic

from saltus.envs.contract import without_numpy
from saltus.envs.tools.functions import complaints
from saltus.envs.tools.toolbox import Made
from saltus.settings import Config
from saltus.toolcalls import ToolCall, write_calls

Text = Annotated[str, pydantic.StringConstraints(strip_whitespace=True, min_length=1)]


class Reference(Config):
    name: str
    arguments: dict[str, Any] = pydantic.Field(default_factory=dict)


class Row(Config):
    script: tuple[Text, ...] = ()
    scenario: str = ""
    state: dict[str, Any] = pydantic.Field(default_factory=dict)
    """Overrides of `env.state`, which give the initial state."""
    expect: dict[str, Any]
    """Overrides of the initial state, which give the expected final state."""
    say: tuple[Text, ...] = ()
    reference: tuple[Reference | str, ...] = ()
    details: dict[str, Any] = pydantic.Field(default_factory=dict)

    @property
    def actions(self) -> list[str]:
        return [
            a if isinstance(a, str) else write_calls([ToolCall(a.name, a.arguments)]) for a in self.reference
        ]


def read_row(needed: str, row: Mapping[str, Any]) -> dict[str, Any]:
    data = {
        key: value
        for key, value in row.items()
        if key not in ("id", "task_id", "split") and value is not None
    }
    try:
        checked = Row.model_validate(data)
    except pydantic.ValidationError as error:
        raise ValueError(complaints(error).replace("valid tuple", "list")) from None
    if not getattr(checked, needed):
        raise ValueError(
            f"it has no {needed}; a script is needed without env.customer, and a scenario with it"
        )
    return data


@dataclass(frozen=True)
class Case:
    """A finished episode, as a user's check and reward functions get it. Its `str` is the transcript."""

    task: Mapping[str, Any]
    state: dict[str, Any]
    calls: list[Made]
    replies: list[str]
    transcript: list[tuple[str, str]]

    def __str__(self) -> str:
        # Indented, so that an agent cannot write a line that passes for the customer's.
        return "\n".join(f"{who}: " + "\n    ".join(text.splitlines()) for who, text in self.transcript)


def comparable(state: Any) -> Any:
    """Normalise a state as JSON without nulls, so that `expect` can ask for a key to be gone.

    Floats keep 12 digits, so that a balance of 0.1 + 0.2 is 0.3.
    """
    return json.loads(
        json.dumps(without_numpy(state), default=str),
        parse_float=lambda digits: float(f"{round(float(digits), 12):.12g}"),
        object_hook=lambda members: {key: value for key, value in members.items() if value is not None},
    )
