"""tau-bench, from the user's own checkout.

Its tools, data, policy and tasks are used, and its `Env` is not: that one's reward overwrites the database
with the reference's, and its customer needs LiteLLM.
"""

import ast
import asyncio
import copy
import importlib
import json
import operator
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from functools import cache, partial
from pathlib import Path
from types import ModuleType
from typing import Any, Literal

from pydantic import PositiveInt

from saltus.envs.adapters.games import FOLDS
from saltus.envs.answers import mentions
from saltus.envs.contract import Observation, Outcome, Split
from saltus.envs.support.conversation import Conversation, Customer
from saltus.envs.support.env import Played
from saltus.envs.tools.functions import ToolError, from_schema
from saltus.envs.tools.toolbox import Toolbox
from saltus.errors import SaltusError, describe
from saltus.records import Task
from saltus.toolcalls import ToolCall, write_calls

REPOSITORY = "https://github.com/sierra-research/tau-bench"
OPERATORS: dict[type, str] = {
    **{ast.Add: "add", ast.Sub: "sub", ast.Mult: "mul", ast.Div: "truediv"},
    **{ast.FloorDiv: "floordiv", ast.Pow: "pow", ast.USub: "neg", ast.UAdd: "pos"},
}
_importing = threading.Lock()


class TauBench(Conversation):
    """The reward is 1 if the database ends as the reference leaves it, and the agent has said the outputs."""

    version = "2"
    final_tools = ("transfer_to_human_agents",)

    def __init__(
        self,
        root: Path = Path("tau-bench"),
        domain: Literal["retail", "airline"] = "retail",
        customer: Played | None = None,
        max_steps: PositiveInt = 30,
        result_chars: PositiveInt = 20_000,
    ) -> None:
        if not (root / "tau_bench/envs" / domain).is_dir():
            raise SaltusError(f"env.root has no tau-bench; run git clone {REPOSITORY} {root}")
        self.root, self.domain, self.customer = root.resolve(), domain, customer
        self.max_steps, self.result_chars, self.side_effects = max_steps, result_chars, bool(customer)

    def _listed(self, domain: str, name: str) -> list[Any]:
        module = _module(self.root, domain, f"tasks_{name}")
        return getattr(module, f"TASKS_{name.upper()}", None) or module.TASKS

    def tasks(self, split: Split) -> list[Task]:
        """List a split's tasks. Only retail has tasks to train on."""
        domain, name = self.domain if split == "test" else "retail", FOLDS[split]
        return [
            Task(f"{domain}-{name}-{index}", {"domain": domain, "list": name, "index": index})
            for index in range(len(self._listed(domain, name)))
        ]

    async def reset(self, task: Task, seed: int) -> Observation:
        await asyncio.to_thread(self._load, task)
        reference = [write_calls([ToolCall(action.name, action.kwargs)]) for action in self.spec.actions]
        # The outputs come first, since a transfer would end the talk.
        told = [f"For your information: {'; '.join(self.spec.outputs)}."] if self.spec.outputs else []
        script = [self.spec.instruction, "Yes, please go on."]
        return await self.begin(Customer(script, self.spec.instruction, self.customer), [*told, *reference])

    def _load(self, task: Task) -> None:
        self.task, part = task, partial(_module, self.root, task.data["domain"])
        self.spec = self._listed(task.data["domain"], task.data["list"])[task.data["index"]]
        self.instructions, self.load_data = part("wiki").WIKI, part("data").load_data
        self.data, tools = self.load_data(), []
        self.invoke: dict[str, Callable[..., str]] = {}
        for tool in part("tools").ALL_TOOLS:
            schema = tool.get_info()["function"]
            name = schema["name"]
            self.invoke[name] = _calculate if name == "calculate" else tool.invoke
            tools.append(from_schema(schema, partial(self.invoke[name], self.data), _run))
        self.toolbox = Toolbox(*tools, result_chars=self.result_chars, in_order=True)

    def details(self) -> dict[str, Any]:
        return {"domain": self.task.data["domain"], "customer": "endpoint" if self.customer else "script"}

    async def settle(self, last: Observation, in_time: bool) -> Outcome:
        right = await asyncio.to_thread(self._data_is_right)
        replies = self.said_by("Agent")
        said_all = all(any(mentions(reply, output) for reply in replies) for output in self.spec.outputs)
        won = in_time and right and said_all
        return Outcome(last, float(won), success=won, signals={"right_state": right, "said_all": said_all})

    def _data_is_right(self) -> bool:
        expected = self.load_data()
        for action in self.spec.actions:
            with suppress(Exception):  # Some references hold calls that fail, and tau-bench goes on.
                self.invoke[action.name](expected, **copy.deepcopy(action.kwargs))
        return json.dumps(self.data, sort_keys=True) == json.dumps(expected, sort_keys=True)


def _run(call: Callable[[], str]) -> str:
    text = call()
    if text.startswith("Error"):
        raise ToolError(text)
    return text


def _calculate(data: Any, expression: str) -> str:
    """Replace tau-bench's calculator, which uses `eval`. Floats make a huge power fail at once."""

    def value(node: ast.expr) -> float:
        match node:
            case ast.Constant(int() | float() as number):
                return float(number)
            case ast.BinOp(left, sign, right) if type(sign) in OPERATORS:
                return getattr(operator, OPERATORS[type(sign)])(value(left), value(right))
            case ast.UnaryOp(sign, operand) if type(sign) in OPERATORS:
                return getattr(operator, OPERATORS[type(sign)])(value(operand))
        raise ValueError("only numbers, + - * / and brackets are allowed")

    return str(round(value(ast.parse(expression.strip(), mode="eval").body), 2))


@cache
def _module(root: Path, domain: str, name: str) -> Any:
    """Import one module under stub parent packages, whose real `__init__` would import LiteLLM."""
    with _importing:
        for package in ("tau_bench", "tau_bench.envs", f"tau_bench.envs.{domain}"):
            sys.modules[package] = ModuleType(package)
            sys.modules[package].__path__ = [str(root.joinpath(*package.split(".")))]
        try:
            return importlib.import_module(f"tau_bench.envs.{domain}.{name}")
        except Exception as error:
            raise SaltusError(
                f"env.root: cannot import {domain}.{name} from {root}: {describe(error)}"
            ) from error
        finally:
            for loaded in [key for key in list(sys.modules) if key.partition(".")[0] == "tau_bench"]:
                del sys.modules[loaded]
