"""Code generation from the user's file of tasks, with repair from the tests' feedback."""

import ast
import re
import textwrap
from collections.abc import Mapping
from operator import itemgetter
from pathlib import Path
from typing import Annotated, Any

from pydantic import Field, PositiveFloat, PositiveInt

from saltus.envs.code_tests import runnable, solution_names
from saltus.envs.common import key_of
from saltus.envs.contract import Observation, Outcome, Split
from saltus.envs.sandbox import SANDBOXES, Limits, Sandbox, Unsupported
from saltus.envs.sandbox.judge import judge
from saltus.envs.sandbox.replies import bound_names, fenced, is_code, parse, without_examples
from saltus.envs.taskfiles import SplitBy, list_field, read_tasks
from saltus.logs.datafiles import text_field
from saltus.records import Task

PROMPT = ("prompt", "text", "question", "problem")
SOLUTION = ("solution", "canonical_solution", "code")
FUTURE = r"(?m)^from __future__ import [\w, ]+"
MBPP_TESTS = ("test_imports", "test_setup_code", "test_list", "challenge_test_list")


class Code:
    """The reward is 1 if every test passes. Until `attempts` run out, a failure is described for a retry."""

    version = "2"
    concurrency = 32
    idle_action = ""

    def __init__(
        self,
        file: Path,
        test_file: Path | None = None,
        attempts: PositiveInt = 3,
        sandbox: Sandbox = "bubblewrap",
        unsupported: Unsupported = "unscored",
        seconds: PositiveFloat = 3.0,
        memory_mb: Annotated[int, Field(ge=64)] = 256,
        output_chars: PositiveInt = 500,
        split_by: SplitBy = "question",
    ) -> None:
        self.split_by = split_by
        self.file, self.test_file, self.attempts, self.unsupported = file, test_file, attempts, unsupported
        self.sandbox, self.limits = SANDBOXES[sandbox], Limits(seconds, memory_mb, output_chars)
        self.sandbox.check()
        self.instructions = f"Reply with the whole solution in one block of Python. {self.sandbox.dialect}"

    def tasks(self, split: Split) -> list[Task]:
        columns = (*PROMPT, "tests", "test", *MBPP_TESTS)
        return read_tasks(
            self.file,
            self.test_file,
            split,
            _read,
            question=itemgetter("prompt"),
            columns=columns,
            split_by=self.split_by,
        )

    def reset(self, task: Task, seed: int) -> Observation:
        self.task, self.steps = task.data, 0
        prompt = self.task["prompt"].strip()
        if self.task["stub"]:
            return Observation(f"Complete this code.\n```python\n{prompt}\n```", state="start")
        example = f" For example: {self.task['example']}" if "example" in self.task else ""
        return Observation(
            f"{prompt}\nThe tests call: {', '.join(self.task['names'])}.{example}", state="start"
        )

    def step(self, action: str) -> Outcome:
        self.steps += 1
        program, feedback = self._program(action), "Reply with Python code."
        if program is not None:
            names, stub = tuple(self.task["names"]), self.task["stub"]
            tests = runnable(self.task["tests"], names, stub)
            verdict = judge(self.sandbox, self.limits, program, names, stub, tests)
            if verdict.status == "passed":
                return Outcome(Observation("Passed.", state="passed"), 1.0, terminated=True, success=True)
            feedback = verdict.feedback
            is_unsupported = verdict.status == "unsupported" and self.unsupported == "unscored"
            if is_unsupported or verdict.status == "untestable":
                return Outcome(Observation(feedback, state="unscored"), success=False, unscored=feedback)
        observation = Observation(feedback, state=key_of(program))
        return Outcome(
            observation, terminated=self.steps >= self.attempts, success=False, valid=program is not None
        )

    def expert(self) -> str:
        if self.task["solution"] is None:
            raise ValueError("this task has no solution to imitate; give each row one, or use no expert")
        return f"```python\n{self._completed(self.task['solution']).strip()}\n```"

    def _program(self, reply: str) -> str | None:
        """Assemble the last block that defines the solution with the other blocks' helpers and imports."""
        if not (blocks := fenced(reply)):
            blocks = [reply] if is_code(reply.strip()) or is_code(f"if 1:\n    {reply.strip()}") else []
        if not blocks:
            return None
        defining = [i for i, block in enumerate(blocks) if self._defines(block)]
        bodies = [i for i, block in enumerate(blocks) if not re.match(r"(def|class|import|from) ", block)]
        main = defining[-1] if defining else (bodies or [0])[0]
        code, names = self._completed(blocks[main]), self.task["names"]
        defined = {name for statement in getattr(parse(code), "body", ()) for name in bound_names(statement)}
        futures = re.findall(FUTURE, f"{self.task['stub']}\n{code}")
        # The prompt's imports and helpers stand, whether or not the reply repeats them.
        return "\n".join(
            [
                *futures,
                re.sub(FUTURE, "", self.task["stub"]) if defining else "",
                *(without_examples(block, names) for block in blocks[:main]),
                re.sub(FUTURE, "", code),
                *(without_examples(block, names, defined) for block in blocks[main + 1 :]),
            ]
        )

    def _defines(self, code: str) -> bool:
        names = "|".join(self.task["names"])
        return bool(
            re.search(rf"(?m)^((async +def|def|class) +({names})\b|({names}) *=(?!=))", textwrap.dedent(code))
        )

    def _completed(self, code: str) -> str:
        """Put a bare function body under the prompt's signature, restoring any indent that it has lost."""
        if self._defines(code) or not self.task["stub"]:
            return textwrap.dedent(code)
        bodies = textwrap.indent(textwrap.dedent(code), "    "), f"    {code.lstrip()}", code
        programs = [f"{self.task['prompt'].rstrip()}\n{body}" for body in bodies]
        return next(filter(parse, programs), programs[0])


def _read(row: Mapping[str, Any]) -> dict[str, Any]:
    prompt = text_field(row, *PROMPT)
    if not prompt.strip():
        raise ValueError("its prompt is empty")
    fields = MBPP_TESTS if row.get("test_list") else ["tests" if row.get("tests") is not None else "test"]
    lines = [line for field in fields for line in list_field(row, field)]
    if not lines:
        raise KeyError("tests")
    if not all(isinstance(line, str) for line in lines):
        raise ValueError(f"tests should be text, not {lines!r:.60}")
    tests = "\n".join(lines)
    solution = text_field(row, *SOLUTION) if any(row.get(field) for field in SOLUTION) else None
    if (tree := parse(tests)) is None:
        raise ValueError("its tests are not valid Python")
    names = [text_field(row, "entry_point")] if row.get("entry_point") else solution_names(tree, solution)
    if not names or not all(name.isidentifier() for name in names):
        raise ValueError("its tests call no function of the solution; name one as entry_point")
    if re.search(r"^def check\(", tests, re.MULTILINE) and not re.search(r"^check\(", tests, re.MULTILINE):
        tests += f"\ncheck({names[0]})"
    # A prompt that is code ends in the signature to complete.
    stub = f"{prompt.rstrip()}\n    pass\n"
    stub = stub if re.search(rf"^def +{names[0]}\b", prompt, re.MULTILINE) and parse(stub) else ""
    runnable(tests, tuple(names), stub)
    data = {"prompt": prompt, "stub": stub, "tests": tests, "names": names, "solution": solution}
    if fields is MBPP_TESTS and not stub:  # Its prompts do not say what the arguments are.
        calls = (n for n in ast.walk(tree) if isinstance(n, ast.Call) and getattr(n.func, "id", "") in names)
        if call := next(calls, None):
            data["example"] = ast.unparse(call)
    return data
