"""The TOML file that describes a network of teams: its schema, checks, reader and writer."""

import graphlib
import json
import re
import tomllib
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from functools import lru_cache
from pathlib import Path
from typing import Annotated, Any, Self

import tomli_w
from pydantic import BeforeValidator, Field, StringConstraints, ValidationError, model_validator

from saltus.errors import SaltusError, check_format
from saltus.parts import parse_toml
from saltus.rollout.forms import Text
from saltus.settings import Config

FORMAT = 1
TASK = "task"
"""The input that every node may read."""
VARIABLE = re.compile(r"\{\{\s*(\w+)\s*\}\}")

Name = Annotated[str, StringConstraints(pattern=r"^\w+$")]
Names = Annotated[
    tuple[Name, ...],
    BeforeValidator(lambda value: [value] if isinstance(value, str) else value),
    Field(min_length=1),
]


class Node(Config):
    """One call of the model. An input goes where the prompt has `{{its name}}`, or else before the prompt."""

    id: Name
    role: str = ""
    prompt: str = ""
    inputs: Names = (TASK,)


class Team(Config):
    """A directed acyclic graph of model calls."""

    name: Name
    description: str = ""
    score: float | None = None
    output: Names
    """A node, or several that vote."""
    nodes: tuple[Node, ...]

    def waves(self) -> list[list[Node]]:
        """Sort the nodes that the output depends on topologically, in sets that can run concurrently."""
        nodes = {node.id: node for node in self.nodes}
        needed = list(self.output)
        for name in needed:
            needed += [other for other in nodes[name].inputs if other in nodes and other not in needed]
        order = graphlib.TopologicalSorter({name: nodes.keys() & nodes[name].inputs for name in needed})
        order.prepare()
        waves = []
        while ready := order.get_ready():
            waves.append([node for node in self.nodes if node.id in ready])
            order.done(*ready)
        return waves

    def check(self, outside: Sequence[str]) -> None:
        """Raise `ValueError` if the team is malformed. `outside` names the task and the earlier layers."""
        ids = [node.id for node in self.nodes]
        _check_distinct([*outside, *ids], "a node or a layer")
        _check_distinct(self.output, "an output")
        _check_known(self.output, ids, "the output")
        for node in self.nodes:
            _check_known(node.inputs, [*outside, *ids], f"the node {node.id}")
            _check_known(VARIABLE.findall(node.prompt), node.inputs, f"the prompt of {node.id}")
        try:
            used = [node.id for wave in self.waves() for node in wave]
        except graphlib.CycleError as cycle:
            raise ValueError(f"its nodes form a cycle: {' -> '.join(cycle.args[1])}") from None
        if unread := [name for name in ids if name not in used]:
            raise ValueError(f"nothing reads the node {unread[0]}")

    @property
    def structure(self) -> object:
        return frozenset(self.output), frozenset(self.nodes)


class Layer(Config):
    """One part of the task, and the teams that can do it."""

    name: Name
    goal: Text
    teams: Annotated[tuple[Team, ...], Field(min_length=1)]

    @property
    def best(self) -> Team:
        return max(self.teams, key=lambda team: (team.score is not None, team.score))


class Network(Config):
    format: Annotated[int, Field(ge=1, le=FORMAT)] = FORMAT
    vote_on: str | None = None
    """A regular expression. Voters are compared by its last match, and not by their whole reply."""
    layers: Annotated[tuple[Layer, ...], Field(min_length=1)]

    @model_validator(mode="after")
    def _well_formed(self) -> Self:
        try:
            re.compile(self.vote_on or "")
        except (re.error, OverflowError, RecursionError) as error:
            raise ValueError(f"vote_on is no regular expression: {error}") from None
        _check_distinct([TASK, *(layer.name for layer in self.layers)], "a layer")
        for depth, layer in enumerate(self.layers):
            _check_distinct((team.name for team in layer.teams), f"a team of {layer.name}")
            for team in layer.teams:
                try:
                    team.check(self.inputs_at(depth))
                except ValueError as fault:
                    raise ValueError(f"in the team {team.name} of {layer.name}, {fault}") from None
        return self

    def inputs_at(self, depth: int) -> list[str]:
        """Name what the layer at this depth may read: the task, and the earlier layers."""
        return [TASK, *(layer.name for layer in self.layers[:depth])]

    def with_teams(self, depth: int, teams: Iterable[Team]) -> "Network":
        changed = self.layers[depth].model_copy(update={"teams": tuple(teams)})
        return self.model_copy(update={"layers": (*self.layers[:depth], changed, *self.layers[depth + 1 :])})


def as_toml(part: Config) -> str:
    """Write every node as a table of its own, so that a change to one shows as a short diff."""

    def lines(table: dict[str, Any], path: str) -> Iterator[str]:
        for key, value in table.items():  # The tables inside it come last.
            if key in ("layers", "teams", "nodes"):
                for child in value:
                    yield f"\n[[{path}{key}]]\n"
                    yield from lines(child, f"{path}{key}.")
            elif isinstance(value, tuple):
                yield f"{key} = {json.dumps(value, ensure_ascii=False)}\n"
            else:
                yield tomli_w.dumps({key: value}, multiline_strings="\r" not in str(value))

    return "".join(lines(part.model_dump(exclude_none=True), ""))


@lru_cache(maxsize=64)
def parse_network(text: str, place: object = "the teams") -> Network:
    try:
        data = parse_toml(text, place)
        check_format(place, data.get("format"), FORMAT)
        return Network.model_validate(data)
    except tomllib.TOMLDecodeError as error:
        raise SaltusError(f"{place} is not valid TOML: {error}") from None
    except ValidationError as error:
        fault = min(error.errors(), key=lambda problem: problem["type"] != "extra_forbidden")
        key = ".".join(str(part + 1 if isinstance(part, int) else part) for part in fault["loc"])
        message = "unknown key" if fault["type"] == "extra_forbidden" else fault["msg"]
        raise SaltusError(
            ": ".join(filter(None, [str(place), key, message.removeprefix("Value error, ")]))
        ) from None


def read_network(path: Path) -> Network:
    try:
        return parse_network(path.read_text(encoding="utf-8-sig"), path)
    except FileNotFoundError:
        raise SaltusError(f"there is no file of teams at {path}") from None
    except UnicodeDecodeError:
        raise SaltusError(f"{path} is not UTF-8 text; save it as UTF-8") from None


def _check_distinct(names: Iterable[str], what: str) -> None:
    if repeated := [name for name, count in Counter(names).items() if count > 1]:
        raise ValueError(f"the name {repeated[0]} is taken, and cannot be {what} too")


def _check_known(names: Iterable[str], known: Sequence[str], owner: str) -> None:
    if unknown := [name for name in names if name not in known]:
        raise ValueError(f"{owner} names {unknown[0]}, which is not among {', '.join(known)}")
