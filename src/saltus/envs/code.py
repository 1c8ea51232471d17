"""Functions to write, from the user's file, and to repair from what their tests say."""

import ast
import builtins
import re
import textwrap
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any

from pydantic import Field, PositiveFloat, PositiveInt

from saltus.envs.common import key_of
from saltus.envs.contract import Observation, Outcome, Split
from saltus.envs.sandbox import SANDBOXES, Limits, Sandbox, Unsupported
from saltus.envs.sandbox.judge import judge
from saltus.envs.sandbox.replies import fenced, is_code, parse
from saltus.envs.taskfiles import read_tasks
from saltus.logs.datafiles import text_field
from saltus.records import Task

SOLUTION = ("solution", "canonical_solution")


class Code:
    """Passing every test pays 1. Until `attempts` run out, a failure is described and can be mended."""

    version = "1"
    concurrency = 32
    idle_action = ""

    def __init__(
        self,
        file: Path,
        test_file: Path | None = None,
        attempts: PositiveInt = 3,
        sandbox: Sandbox = "monty",
        unsupported: Unsupported = "unscored",
        seconds: PositiveFloat = 3.0,
        memory_mb: Annotated[int, Field(ge=64)] = 256,
        output_chars: PositiveInt = 500,
    ) -> None:
        self.file, self.test_file, self.attempts, self.unsupported = file, test_file, attempts, unsupported
        self.sandbox, self.limits = SANDBOXES[sandbox], Limits(seconds, memory_mb, output_chars)
        self.sandbox.check()
        self.instructions = f"Reply with the whole solution in one block of Python. {self.sandbox.dialect}"

    def tasks(self, split: Split) -> list[Task]:
        return read_tasks(self.file, self.test_file, split, _read)

    def reset(self, task: Task, seed: int) -> Observation:
        self.task, self.steps = task.data, 0
        prompt = self.task["prompt"].strip()
        if self.task["stub"]:
            return Observation(f"Complete this code.\n```python\n{prompt}\n```", state="start")
        return Observation(f"{prompt}\nThe tests call: {', '.join(self.task['names'])}.", state="start")

    def step(self, action: str) -> Outcome:
        self.steps += 1
        program, feedback = self._program(action), "Reply with Python code."
        if program is not None:
            tests = self.task["stub"], self.task["tests"]
            verdict = judge(self.sandbox, self.limits, program, self.task["names"], *tests)
            if verdict.status == "passed":
                return Outcome(Observation("Passed.", state="passed"), 1.0, terminated=True, success=True)
            feedback = verdict.feedback
            lacking = verdict.status == "unsupported" and self.unsupported == "unscored"
            if lacking or verdict.status == "untestable":
                return Outcome(Observation(feedback, state="unscored"), success=False, unscored=feedback)
        seen = Observation(feedback, state=key_of(program))
        return Outcome(seen, terminated=self.steps >= self.attempts, success=False, valid=program is not None)

    def expert(self) -> str:
        if self.task["solution"] is None:
            raise ValueError("this task has no solution to imitate; give each row one, or use no expert")
        return f"```python\n{self._completed(self.task['solution']).strip()}\n```"

    def _program(self, reply: str) -> str | None:
        """Of several blocks, the last that defines what is asked for, as the others tend to be examples."""
        if not (blocks := fenced(reply)):
            blocks = [reply] if is_code(reply.strip()) or is_code(f"if 1:\n    {reply.strip()}") else []
        if not blocks:
            return None
        code = next((block for block in reversed(blocks) if self._defines(block)), blocks[0])
        # The prompt's imports and helpers stand, whether or not the reply repeats them.
        before = self.task["stub"] if self._defines(code) and "__future__" not in code else ""
        return before + self._completed(code)

    def _defines(self, code: str) -> bool:
        names = "|".join(self.task["names"])
        return bool(re.search(rf"(?m)^(def +({names})\b|({names}) *=)", textwrap.dedent(code)))

    def _completed(self, code: str) -> str:
        """A bare body goes under the prompt's signature. It may have lost its indent, or its first line's."""
        if self._defines(code) or not self.task["stub"]:
            return textwrap.dedent(code)
        bodies = textwrap.indent(textwrap.dedent(code), "    "), f"    {code.lstrip()}", code
        programs = [f"{self.task['prompt'].rstrip()}\n{body}" for body in bodies]
        return next(filter(parse, programs), programs[0])


def _read(row: Mapping[str, Any]) -> dict[str, Any]:
    prompt, given = text_field(row, "prompt"), row.get("tests")
    if not prompt.strip():
        raise ValueError("its prompt is empty")
    if isinstance(given, list) and all(isinstance(line, str) for line in given):
        tests = "\n".join(given)
    else:
        tests = text_field(row, "tests", "test")
    if (tree := parse(tests)) is None:
        raise ValueError("its tests are not valid Python")
    names = [text_field(row, "entry_point")] if row.get("entry_point") else _undefined_calls(tree)
    if not names or not all(name.isidentifier() for name in names):
        raise ValueError("its tests call no function of the solution; name one as entry_point")
    if re.search(r"^def check\(", tests, re.MULTILINE) and not re.search(r"^check\(", tests, re.MULTILINE):
        tests += f"\ncheck({names[0]})"
    # A prompt that is code ends in the signature to complete.
    stub = f"{prompt.rstrip()}\n    pass\n"
    stub = stub if re.search(rf"^def +{names[0]}\b", prompt, re.MULTILINE) and parse(stub) else ""
    known = any(row.get(field) for field in SOLUTION)
    solution = text_field(row, *SOLUTION) if known else None
    return {"prompt": prompt, "stub": stub, "tests": tests, "names": names, "solution": solution}


def _undefined_calls(tests: ast.Module) -> list[str]:
    called, defined = set(), set(dir(builtins))
    for node in ast.walk(tests):
        match node:
            case ast.Call(func=ast.Name(id=name)):
                called.add(name)
            case ast.Name(id=name, ctx=ast.Store()) | ast.arg(arg=name):
                defined.add(name)
            case ast.FunctionDef() | ast.ClassDef() | ast.alias():
                defined.add(getattr(node, "asname", None) or node.name)
    return sorted(called - defined)
