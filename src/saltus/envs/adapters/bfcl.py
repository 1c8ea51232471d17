"""The multi-turn sets of the Berkeley Function Calling Leaderboard.

Its own executor passes text to `eval`, and keeps back ends in globals. So only its back ends, its data and
its two comparisons are used.
"""

import ast
import copy
import importlib
import importlib.util
import inspect
import json
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import cache
from importlib.resources import files
from typing import Annotated, Any, Literal, get_args

from pydantic import Field, PositiveInt

from saltus.envs.common import key_of
from saltus.envs.contract import Observation, Outcome, Split, split_of
from saltus.envs.tools.functions import ToolError, from_schema
from saltus.envs.tools.toolbox import Toolbox
from saltus.errors import SaltusError
from saltus.records import Task, as_text
from saltus.toolcalls import FAILURE, ToolCall, write_calls

Set = Literal["base", "miss_func", "miss_param", "long_context"]
SETS = list(get_args(Set))
MORE_TOOLS = "You have more tools now. Please try again."
JSON_TYPES = {"dict": "object", "float": "number"}


class BFCL:
    """A reply without a call ends the turn, which is then checked. The reward is 1 if every turn passes."""

    version = "1"
    own_process = True  # Its back ends write to globals, and one huge power would hold up every thread.
    idle_action = "I cannot do that."
    instructions = (
        "Use the tools to do what the user asks. When it is done, or if a tool or a detail is missing, "
        "say so without calling any."
    )

    def __init__(
        self,
        sets: Annotated[list[Set], Field(min_length=1)] = SETS,
        max_steps: PositiveInt = 20,
        result_chars: PositiveInt = 100_000,
    ) -> None:
        if importlib.util.find_spec("bfcl_eval") is None:
            raise SaltusError(
                "this needs bfcl-eval, which is missing; run pip install --no-deps bfcl-eval mpmath"
            )
        self.sets, self.max_steps, self.result_chars = sets, max_steps, result_chars
        self.config = importlib.import_module("bfcl_eval.constants.executable_backend_config")
        self.checker = importlib.import_module("bfcl_eval.eval_checker.multi_turn_eval.multi_turn_checker")

    def tasks(self, split: Split) -> list[Task]:
        """The sets are variants of the same scenarios, and a scenario's variants stay in one split."""
        tasks = [
            Task(name, {"set": kind, "scenario": name.rpartition("_")[2]})
            for kind in self.sets
            for name in _rows(f"BFCL_v4_multi_turn_{kind}.json", "id")
        ]
        return [task for task in tasks if split_of(f"bfcl {task.data['scenario']}") == split]

    def reset(self, task: Task, seed: int) -> Observation:
        self.task, file = task, f"BFCL_v4_multi_turn_{task.data['set']}.json"
        self.entry = _rows(file, "id")[task.id]
        self.reference = _rows(f"possible_answer/{file}", "id")[task.id]["ground_truth"]
        self.back_ends, self.reference_back_ends = self._back_ends(), self._back_ends()
        documents = self.config.MULTI_TURN_FUNC_DOC_FILE_MAPPING
        tools = [
            from_schema(schema, getattr(back_end, name), _run)
            for kind, back_end in self.back_ends.items()
            for name, schema in _rows(f"multi_turn_func_doc/{documents[kind]}", "name").items()
        ]
        self.toolbox = Toolbox(*tools, result_chars=self.result_chars, in_order=True)
        self.toolbox.unlisted = {
            name for late in self.entry.get("missed_function", {}).values() for name in late
        }
        return self._begin(0)

    def _back_ends(self) -> dict[str, Any]:
        back_ends = {}
        for kind in self.entry["involved_classes"]:
            back_ends[kind] = getattr(
                importlib.import_module(self.config.CLASS_FILE_PATH_MAPPING[kind]), kind
            )()
            if kind not in self.config.STATELESS_CLASSES:
                scenario = copy.deepcopy(self.entry["initial_config"].get(kind, {}))
                back_ends[kind]._load_scenario(scenario, long_context=self.task.data["set"] == "long_context")
        return copy.deepcopy(back_ends)  # Long contexts are made of the module's own objects.

    def _begin(self, turn: int) -> Observation:
        self.turn, self.steps, self.earlier = turn, 0, len(self.toolbox.calls)
        self.toolbox.unlisted -= set(self.entry.get("missed_function", {}).get(str(turn), ()))
        self.wanted = list(map(self._parse, self.reference[turn]))
        singly = len(self.wanted) <= self.max_steps
        self.to_do = [write_calls([call]) for call in self.wanted] if singly else [write_calls(self.wanted)]
        return self._show(
            "\n".join(message["content"] for message in self.entry["question"][turn]) or MORE_TOOLS
        )

    def _show(self, text: str) -> Observation:
        return self.toolbox.show(text, key_of(self.turn, [c for c in self.toolbox.calls if not c.failed]))

    def _parse(self, written: str) -> ToolCall:
        """Parse a reference call, which is Python with literal arguments."""
        call: Any = ast.parse(written.strip(), mode="eval").body
        names = inspect.signature(self._method(call.func.id)).parameters
        given = [*zip(names, call.args, strict=False), *((word.arg, word.value) for word in call.keywords)]
        return ToolCall(call.func.id, {name: ast.literal_eval(value) for name, value in given})

    def _method(self, name: str) -> Callable[..., Any]:
        return next(
            getattr(back_end, name)
            for back_end in self.reference_back_ends.values()
            if hasattr(back_end, name)
        )

    def details(self) -> dict[str, Any]:
        return dict(self.task.data)

    def expert(self) -> str:
        return self.to_do[0] if self.to_do else "Done." if self.wanted else self.idle_action

    async def step(self, action: str) -> Outcome:
        self.steps += 1
        if self.to_do[:1] == [action]:
            del self.to_do[0]
        if outcome := await self.toolbox.run(action):
            assert isinstance(outcome.observation, Observation)
            observation = self._show(as_text(outcome.observation.content))
            return replace(outcome, observation=observation, truncated=self.steps > self.max_steps)
        right = self._turn_is_right()
        passed = self.turn + right
        if right and passed < len(self.reference):
            return Outcome(self._begin(passed))
        signals = {"turns_passed": passed / len(self.reference)}
        return Outcome(self._show("That is all."), float(right), True, success=right, signals=signals)

    def _turn_is_right(self) -> bool:
        """Check the turn. As in BFCL, one with no reference call passes, though its calls have effect."""
        expected = [_result(self._method(call.name), **call.arguments) for call in self.wanted]
        results = [record.result for record in self.toolbox.calls]
        return not self.wanted or (
            len(results) > self.earlier
            and self.checker.state_checker(self.back_ends, self.reference_back_ends)["valid"]
            and self.checker.response_checker(results, expected, self.turn)["valid"]
        )


def _result(method: Callable[..., Any], /, **arguments: Any) -> str:
    try:
        result = method(**arguments)
    except Exception as error:
        return f"Error during execution: {error}"
    with suppress(TypeError, ValueError):
        return json.dumps(result) if isinstance(result, dict) else str(result)
    return str(result)


def _run(call: Callable[[], Any]) -> str:
    text = _result(call)
    if FAILURE.match(text):
        raise ToolError(text)
    return text


@cache
def _rows(file: str, key: str) -> dict[str, Any]:
    def as_json_schema(schema: dict[str, Any]) -> dict[str, Any]:
        kind = schema.get("type")
        return schema | {"type": JSON_TYPES.get(kind, kind)} if isinstance(kind, str) else schema

    path = files("bfcl_eval") / "data" / file
    if not path.is_file():
        raise SaltusError(f"this bfcl-eval has no {file}; run pip install --no-deps bfcl-eval==2026.3.23")
    hook = as_json_schema if file.startswith("multi_turn_func_doc") else None
    rows = (json.loads(line, object_hook=hook) for line in path.read_bytes().splitlines() if line.strip())
    return {row[key]: row for row in rows}
