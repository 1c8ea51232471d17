"""Tests in one session and the solution in another, with only plain data between them.

So a solution cannot see the tests, end them, or change what they compare with.
"""

import re
from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

from saltus.envs.sandbox.guest import revive
from saltus.envs.sandbox.session import Limits, Result, Session, shown


class Verdict(NamedTuple):
    status: Literal["passed", "failed", "unsupported", "untestable"]
    """The solution can cause `unsupported`. Only the tests can cause `untestable`."""
    feedback: str = ""


class _Solution:
    """Answers the tests' calls, and remembers how they went."""

    def __init__(self, session: Session) -> None:
        self.session = session
        self.last: tuple[str, list[Any], dict[str, Any], Result] | None = None
        self.stopped: Result | None = None  # No test may catch this and go on.

    def call(self, name: str, arguments: list[Any], keywords: dict[str, Any]) -> Any:
        if self.stopped:
            raise RuntimeError(self.stopped.error)
        inputs = {"_arguments": arguments, "_keywords": keywords}
        result = self.session.run(f"{name}(*_arguments, **_keywords)", inputs)
        self.last = name, arguments, keywords, result
        self.stopped = result if result.status in ("limit", "unsupported") else None
        if result.status != "ok":
            raise revive(result.error)
        return result.value

    def story(self) -> str:
        if self.last is None:
            return ""
        name, arguments, keywords, result = self.last
        given = [*map(shown, arguments), *(f"{key}={shown(value)}" for key, value in keywords.items())]
        ending = f"returned {shown(result.value)}" if result.status == "ok" else "failed"
        return f"The last call, {name}({self.session.cut(', '.join(given))}), {self.session.cut(ending)}."


def judge(
    sandbox: type[Session], limits: Limits, program: str, names: Sequence[str], helpers: str, tests: str
) -> Verdict:
    """Run `helpers` and then `tests`, in which `names` stand for the functions of `program`."""
    # It is no script here.
    program = re.sub(r"(?m)^if __name__ *== *['\"]__main__['\"]", "if False", program)
    with sandbox(limits=limits) as theirs:
        if (loaded := theirs.run(f"{program}\npass")).status != "ok":
            return _failure(loaded)
        solution = _Solution(theirs)
        stand_ins = "".join(f"def {name}(*a, **k): return _call({name!r}, a, k)\n" for name in names)
        with sandbox({"_call": solution.call}, limits) as ours:
            result = ours.run(f"{helpers}\n{stand_ins}{tests}\npass")
    if solution.stopped:
        return _failure(solution.stopped, solution.story())
    if solution.last is None or result.status == "unsupported":
        return Verdict(
            "untestable", f"The tests cannot run: {result.error or 'they never call the solution'}"
        )
    return Verdict("passed") if result.status == "ok" else _failure(result, solution.story())


def _failure(result: Result, story: str = "") -> Verdict:
    if result.status == "unsupported":
        return Verdict("unsupported", f"The sandbox lacks a feature: {result.error}")
    return Verdict("failed", f"{result.error}\n{story}".strip())
