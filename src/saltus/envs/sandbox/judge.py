"""Runs a task's tests in one sandbox session, and the solution in another.

A solution therefore cannot see the tests, end them, or change what they compare with.
"""

import re
from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import Any, Literal, NamedTuple

from saltus.envs.sandbox.guest import revive
from saltus.envs.sandbox.session import Limits, Result, Session, shown

_CONNECT = """\
exec(_source, _module := {"__name__": "bridge"})
_bridge = _module["Bridge"](globals(), _send, _is_tests, _has_classes)"""


class Verdict(NamedTuple):
    status: Literal["passed", "failed", "unsupported", "untestable"]
    """The solution can cause `unsupported`. Only the tests can cause `untestable`."""
    feedback: str = ""


class _Trial:
    """Relays the tests' calls to the solution as plain data, and records how they ended."""

    def __init__(self, solution: Session, tests: Session) -> None:
        self.solution, self.tests = solution, tests
        self.called = False
        self.stopped: Result | None = None  # No test may catch this and go on.
        self._last: tuple[str, list[Any], dict[str, Any], Result] | None = None
        tests.functions["_call"] = self._call

    def run(self, names: Sequence[str], helpers: str, tests: str) -> Result:
        stubs = "".join(f"def {name}(*a, **k): return _call({name!r}, a, k)\n" for name in names)
        return self.tests.run(f"{helpers}\n{stubs}{tests}\npass")

    def last_call(self) -> Sequence[str] | None:
        """Return the name, the arguments and the result of the last call to the solution."""
        if self._last is None:
            return None
        name, arguments, keywords, result = self._last
        given = [*map(shown, arguments), *(f"{key}={shown(value)}" for key, value in keywords.items())]
        return (
            name,
            ", ".join(given),
            f"returned {shown(result.value)}" if result.status == "ok" else "failed",
        )

    def _call(self, name: str, arguments: list[Any], keywords: dict[str, Any]) -> Any:
        inputs = {"_arguments": arguments, "_keywords": keywords}
        result = self._run_in(self.solution, f"{name}(*_arguments, **_keywords)", inputs)
        self._last = name, arguments, keywords, result
        return _value(result)

    def _run_in(self, session: Session, code: str, inputs: dict[str, Any]) -> Result:
        if self.stopped:
            raise RuntimeError(self.stopped.error)
        self.called = True
        result = session.run(code, inputs)
        if result.status in ("limit", "unsupported"):
            self.stopped = self.stopped or result
        return result


class _BridgedTrial(_Trial):
    """A trial in full CPython, where objects, iterators, functions and changes to arguments cross too."""

    def __init__(self, solution: Session, tests: Session) -> None:
        super().__init__(solution, tests)
        tests.functions = {"_send": lambda request: self._serve(solution, request)}
        solution.functions = {"_send": lambda request: self._serve(tests, request)}

    def run(self, names: Sequence[str], helpers: str, tests: str) -> Result:
        has_classes = any(name[0].isupper() for name in names) or bool(re.search(r"(?m)^class ", helpers))
        for session in (self.solution, self.tests):
            inputs = {"_source": _bridge(), "_is_tests": session is self.tests, "_has_classes": has_classes}
            connected = session.run(_CONNECT, inputs)
            if connected.status != "ok":
                self.stopped = connected  # The solution has broken its interpreter.
                return connected
        return self.tests.run("_bridge.run_tests(*_given)", {"_given": [helpers, tests, list(names)]})

    def last_call(self) -> Sequence[str] | None:
        return self.tests.run("_bridge.describe_last_call()").value

    def _serve(self, session: Session, request: Any) -> Any:
        reply = _value(self._run_in(session, "_bridge.serve(_request)", {"_request": request}))
        match reply:
            case ["raised", [[_, str(kind)], *_], str(message)] if session.lacks(f"{kind}: {message}"):
                self.stopped = Result("unsupported", error=session.cut(f"{kind}: {message}"))
        return reply


def judge(
    sandbox: type[Session], limits: Limits, program: str, names: Sequence[str], helpers: str, tests: str
) -> Verdict:
    """Run `helpers` and then `tests`, in which `names` stand for the functions and classes of `program`."""
    # The solution is imported, so its main block must not run.
    program = re.sub(r"(?m)^if __name__ *== *['\"]__main__['\"]", "if False", program)
    with sandbox(limits=limits) as solution, sandbox(limits=limits) as testing:
        trial = (_BridgedTrial if sandbox.is_cpython else _Trial)(solution, testing)
        loaded = solution.run(f"{program}\npass")
        if loaded.status != "ok":
            return _failure(loaded)
        result = trial.run(names, helpers, tests)
        if not trial.stopped and (not trial.called or result.status == "unsupported"):
            return Verdict(
                "untestable", f"The tests cannot run: {result.error or 'they never call the solution'}"
            )
        if not trial.stopped and result.status == "ok":
            return Verdict("passed")
        last = trial.last_call()
        last_call = (
            f"The last call, {last[0]}({testing.cut(last[1])}), {testing.cut(last[2])}." if last else ""
        )
        return _failure(trial.stopped or result, last_call)


def _value(result: Result) -> Any:
    if result.status != "ok":
        raise revive(result.error)
    return result.value


def _failure(result: Result, last_call: str = "") -> Verdict:
    if result.status == "unsupported":
        return Verdict("unsupported", f"The sandbox lacks a feature: {result.error}")
    return Verdict("failed", f"{result.error}\n{last_call}".strip())


@cache
def _bridge() -> str:
    return Path(__file__).with_name("bridge.py").read_text(encoding="utf-8")
