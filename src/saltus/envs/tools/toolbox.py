"""Runs the tool calls in an action, and returns their results as the next observation."""

import copy
import inspect
from collections.abc import Iterable, Iterator, Mapping
from functools import partial
from typing import Any, NamedTuple

import pydantic_core

from saltus.aio import gather
from saltus.endpoint import Unavailable
from saltus.envs.common import cut
from saltus.envs.contract import Observation, Outcome, without_numpy
from saltus.envs.host import EnvironmentFailure, hosted
from saltus.envs.tools.functions import Tool, ToolError, from_function
from saltus.envs.tools.servers import Connection, is_server
from saltus.errors import SaltusError, describe, unknown
from saltus.toolcalls import TOOL_ERROR, ToolCall, attempts_call, read_calls, write_results

MALFORMED = "Error: the call could not be read. Give a tool's name, and its arguments as a JSON object."


class Made(NamedTuple):
    """A tool call that was made, with its result. Its repr is hashed into state keys."""

    name: str
    arguments: Any
    result: str
    """The full result, even if the model saw it truncated."""
    failed: bool


class Toolbox:
    """An episode's tools. A source is a typed function, an object with such methods, or an MCP server.

    A server is an object of the `mcp` package, a command as a list, or a URL.
    """

    def __init__(
        self, *sources: Any, timeout: float = 20.0, result_chars: int = 8000, in_order: bool = False
    ) -> None:
        self._timeout, self._result_chars, self._in_order = timeout, result_chars, in_order
        self._servers = list(filter(is_server, sources))
        self._connections: list[Connection] = []
        self.tools: dict[str, Tool] = {}
        self.unlisted: set[str] = set()
        """Tools that can be called, though their schemas are not shown to the model."""
        self.calls: list[Made] = []
        self._add(tool for source in sources if not is_server(source) for tool in _tools_of(source))

    def _add(self, tools: Iterable[Tool]) -> None:
        for tool in tools:
            if self.tools.setdefault(tool.name, tool) is not tool:
                raise SaltusError(f"two tools are called {tool.name}; rename one")

    async def open(self) -> None:
        """Connect to the servers."""
        while self._servers:
            connection = Connection(self._servers.pop(0))
            self._connections.append(connection)
            self._add(await connection.listed)

    async def close(self) -> None:
        await gather(connection.close() for connection in self._connections)

    def show(self, text: str, state: str | None = None) -> Observation:
        """Return an observation with this text and the tools' schemas."""
        if self._servers:
            raise SaltusError("a Toolbox with an MCP server needs `await toolbox.open()` first")
        schemas = [tool.schema for name, tool in self.tools.items() if name not in self.unlisted]
        return Observation(text, state=state, tools=schemas)

    async def run(self, action: str) -> Outcome | None:
        """Run an action's tool calls and return the outcome, or `None` if it is not meant as a call."""
        if not (calls := read_calls(action)):
            name, bracket, _ = action.strip().partition("(")
            if not (attempts_call(action) or (bracket and name in self.tools)):
                return None
            return Outcome(self.show(write_results([MALFORMED])), valid=False, signals={TOOL_ERROR: 1.0})
        if self._in_order:
            answers = [await self._answer(call) for call in calls]
        else:
            answers = await gather(map(self._answer, calls))
        records = [record for record, _ in answers]
        self.calls += records
        return Outcome(
            self.show(write_results(cut(record.result, self._result_chars) for record in records)),
            valid=all(valid for _, valid in answers),
            signals={TOOL_ERROR: float(any(record.failed for record in records))},
        )

    def called(self, name: str, /, **arguments: Any) -> bool:
        """Tell whether a call to this tool has succeeded, with at least these arguments."""
        return any(
            call.name == name and not call.failed and arguments.items() <= call.arguments.items()
            for call in self.calls
        )

    async def _answer(self, call: ToolCall) -> tuple[Made, bool]:
        """Run one call. Return its record, and whether the call was valid."""
        failure = partial(Made, *call, failed=True)
        if call.name not in self.tools:
            return failure(f"Error: {unknown('tool', call.name, self.tools.keys() - self.unlisted)}"), False
        try:
            if not isinstance(call.arguments, Mapping):
                raise TypeError("they should be a JSON object")
            bound = self.tools[call.name].bind(copy.deepcopy(dict(call.arguments)))
        except (TypeError, RecursionError) as fault:
            return failure(f"Error: bad arguments for {call.name}: {fault}"), False
        try:
            return Made(*call, _as_text(await hosted(bound, self._timeout)), False), True
        except EnvironmentFailure as fault:
            if fault.ending == "timeout":
                return failure(f"Error: {call.name} gave no answer in {self._timeout:g} s."), True
            error = fault.__cause__ or fault
            if isinstance(error, Unavailable):  # No fault of the policy's.
                raise SaltusError(str(error)) from None
            return failure(str(error) if isinstance(error, ToolError) else f"Error: {describe(error)}"), True


def _tools_of(source: Any) -> Iterator[Tool]:
    if isinstance(source, Tool):
        yield source
    elif inspect.isroutine(source) or isinstance(source, partial):
        yield from_function(source)
    else:
        names = [name for name, _ in inspect.getmembers(type(source), inspect.isfunction) if name[0] != "_"]
        if not names:
            raise SaltusError(
                f"{source!r:.80} has no tools; give a function, or an object with public methods"
            )
        yield from (from_function(getattr(source, name)) for name in names)


def _as_text(result: Any) -> str:
    def unknown_to_json(value: Any) -> Any:
        return value.tolist() if hasattr(value, "tolist") else str(value)

    if isinstance(result, str):
        return result
    return pydantic_core.to_json(without_numpy(result), fallback=unknown_to_json).decode()
