"""The `support` environment: a customer service dialogue on the user's own tasks, prompt and tools."""

import copy
import json
import re
import uuid
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Annotated, Any

from pydantic import AfterValidator, BeforeValidator, Field, FiniteFloat, PositiveFloat, PositiveInt

from saltus import parts
from saltus.endpoint import EndpointSettings
from saltus.envs.answers import mentions
from saltus.envs.contract import Observation, Outcome, Split
from saltus.envs.host import hosted
from saltus.envs.remote import Judging, endpoint_settings
from saltus.envs.rewards import Rewards, Rubric
from saltus.envs.support.cases import Case, Reference, Row, comparable, read_row
from saltus.envs.support.conversation import Conversation, Customer
from saltus.envs.taskfiles import SplitBy, read_tasks
from saltus.envs.tools.toolbox import Toolbox
from saltus.errors import SaltusError, describe, unknown
from saltus.extras import require
from saltus.logs.containers.text import read_text
from saltus.parts import overlaid
from saltus.records import Task

LOAD, DUMP, EPISODE = "load_state", "dump_state", "{episode}"


def _is_url(source: object) -> bool:
    return isinstance(source, str) and source.startswith(("http://", "https://"))


def _without_secrets(source: str | list[str]) -> str | list[str]:
    if _is_url(source) and re.search("[@?]", str(source).replace(f"?episode={EPISODE}", "")):
        raise SaltusError(
            "env.tools is saved with the run; build a URL with a secret in a ./file.py:function"
        )
    return source


Source = Annotated[str | Annotated[list[str], Field(min_length=1)], AfterValidator(_without_secrets)]
Played = Annotated[EndpointSettings, BeforeValidator(partial(endpoint_settings, "env.customer"))]


class Support(Conversation):
    """An episode succeeds if it leaves the expected state, and the agent has said what it had to."""

    version = "2"

    def __init__(
        self,
        file: Path,
        prompt: Path,
        tools: list[Source],
        state: Path | None = None,
        test_file: Path | None = None,
        customer: Played | None = None,
        check: str | None = None,
        rules: dict[str, str] | None = None,
        judge: Judging | None = None,
        rubric: str | None = None,
        weights: dict[str, FiniteFloat] | None = None,
        max_steps: PositiveInt = 30,
        tool_timeout: PositiveFloat = 20.0,
        result_chars: PositiveInt = 8000,
        in_order: bool = False,
        split_by: SplitBy = "question",
    ) -> None:
        self.split_by = split_by
        self.file, self.test_file, self.customer, self.max_steps = file, test_file, customer, max_steps
        self.instructions = _read("env.prompt", prompt, str.strip)
        self.base = _read("env.state", state, json.loads) if state else {}
        if not isinstance(self.base, dict):
            raise SaltusError(f"env.state: {state} should hold one JSON object")
        self.sources = [s if isinstance(s, list) or _is_url(s) else parts.load(s, {}, "tools") for s in tools]
        self.make_toolbox = partial(
            Toolbox, timeout=tool_timeout, result_chars=result_chars, in_order=in_order
        )
        self.side_effects = bool(customer) or any(map(_is_url, tools))  # Neither would play the same again.
        self.check = parts.load(check, {}, "check") if check else self._as_expected
        if bool(judge) != bool(rubric):
            raise SaltusError("env.judge and env.rubric go together; give both or neither")
        custom = {name: parts.load(rule, {}, "rule") for name, rule in (rules or {}).items()}
        if judge and rubric:
            custom["judge"] = Rubric(rubric, **judge.model_dump())
        self.rewards = self._weighted(custom, weights or {})

    def _weighted(self, custom: dict[str, Callable[..., Any]], weights: dict[str, float]) -> Rewards:
        built_in = {"success": lambda _: self.success, "calls": self._calls_made}
        for name in custom.keys() & built_in.keys():
            raise SaltusError(f"env.rules.{name} has the name of a built-in part; rename it")
        for name in weights.keys() - {*built_in, *custom}:
            raise unknown(
                "key", f"env.weights.{name}", [f"env.weights.{known}" for known in (*built_in, *custom)]
            )
        for name in custom.keys() - weights.keys():
            raise SaltusError(f"env.weights.{name} is missing; give a weight, or 0 only to log it")
        weights = {"success": 1.0, "calls": 0.0} | weights
        return Rewards(**{name: (weights[name], rule) for name, rule in (built_in | custom).items()})

    def tasks(self, split: Split) -> list[Task]:
        return read_tasks(
            self.file,
            self.test_file,
            split,
            partial(read_row, "scenario" if self.customer else "script"),
            question=lambda row: [row["scenario" if self.customer else "script"], row.get("state") or {}],
            columns=Row.model_fields,
            split_by=self.split_by,
        )

    async def reset(self, task: Task, seed: int) -> Observation:
        self.task, self.row = task, Row.model_validate(task.data)
        self.initial_state = overlaid(self.base, self.row.state)
        self.state = copy.deepcopy(self.initial_state)
        self.toolbox = await hosted(lambda: self.make_toolbox(*map(self._fresh, self.sources)))
        await self.toolbox.open()
        load, self.dump = (self.toolbox.tools.pop(name, None) for name in (LOAD, DUMP))
        if bool(load) != bool(self.dump):
            raise SaltusError(f"the tools {LOAD} and {DUMP} go together; offer both or neither")
        if load and any(_is_url(source) and EPISODE not in str(source) for source in self.sources):
            raise SaltusError(f"episodes would share a server's state; end its URL with ?episode={EPISODE}")
        if load:
            await hosted(load.bind({"state": self.state}))
        for action in self.row.reference:
            if isinstance(action, Reference) and action.name not in self.toolbox.tools:
                raise SaltusError(f"task {task.id}: {unknown('tool', action.name, self.toolbox.tools)}")
        if not self.row.reference:
            self.expert = None  # type: ignore[assignment]
        return await self.begin(Customer(self.row.script, self.row.scenario, self.customer), self.row.actions)

    def _fresh(self, source: Any) -> Any:
        if isinstance(source, list):
            require("mcp", "mcp")
            from mcp import StdioServerParameters

            return StdioServerParameters(command=source[0], args=source[1:], cwd=self.file.parent)
        return source.replace(EPISODE, uuid.uuid4().hex) if isinstance(source, str) else source(self.state)

    def details(self) -> dict[str, Any]:
        return self.row.details

    async def settle(self, last: Observation, in_time: bool) -> Outcome:
        if self.dump:
            dumped = await hosted(self.dump.bind({}))
            self.state = self.state | (json.loads(dumped) if isinstance(dumped, str) else dumped)
        case = Case(self.task.data, self.state, self.toolbox.calls, self.said_by("Agent"), self.transcript)
        right = await hosted(partial(self.check, case))
        if right not in (True, False):
            raise SaltusError(f"env.check gave {right!r:.80}; it should be True or False")
        said_all = all(any(mentions(reply, text) for reply in case.replies) for text in self.row.say)
        self.success = in_time and bool(right) and said_all
        outcome = await self.rewards.finish(case, last, success=self.success)
        return replace(outcome, signals={"right_state": right, "said_all": said_all, **outcome.signals})

    def _as_expected(self, case: Case) -> bool:
        return comparable(case.state) == comparable(overlaid(self.initial_state, self.row.expect))

    def _calls_made(self, case: Case) -> float:
        """Return the share of the reference's tool calls that were made."""
        calls = [action for action in self.row.reference if isinstance(action, Reference)]
        return sum(self.toolbox.called(c.name, **c.arguments) for c in calls) / len(calls) if calls else 1.0


def _read(key: str, path: Path, parse: Callable[[str], Any]) -> Any:
    try:
        return parse(read_text(path))
    except (OSError, ValueError) as error:
        raise SaltusError(f"{key}: cannot read {path}: {describe(error)}") from None
