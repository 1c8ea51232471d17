"""A sandbox on Monty, an interpreter for a subset of Python with no access to the system."""

import atexit
import builtins
import importlib
import re
import sys
import threading
from collections.abc import Callable
from datetime import UTC, datetime
from functools import cache
from typing import Any

from saltus.envs.sandbox.guest import describe, pack, unpack
from saltus.envs.sandbox.session import NOW, PATIENCE, LimitReached, Result, Session
from saltus.extras import require

# Monty has a part of each. Only these are looked into, since the code can put any name in an error.
MODULES = (
    *("asyncio", "base64", "bisect", "builtins", "collections", "copy", "csv", "dataclasses", "datetime"),
    *("decimal", "functools", "hashlib", "itertools", "json", "math", "os", "pathlib", "random", "re"),
    *("statistics", "sys", "time", "types", "typing", "unicodedata"),
)
NEVER_RIGHT = ("exit", "quit", "_exit", "abort", "input", "breakpoint")  # They would fail in CPython too.
_pooling = threading.Lock()


class Monty(Session):
    dialect = "Use a subset of Python: no yield, del or custom exceptions; import only math, re and the like."
    is_cpython = False

    @staticmethod
    @cache
    def check() -> None:
        require("sandbox", "pydantic_monty")

    @staticmethod
    def lacks(error: str) -> bool:
        return _is_unsupported(error)

    def _start(self) -> None:
        with _pooling:
            pool = _pool(self.limits.seconds)
        self._exits = False
        self._worker = pool.checkout(
            limits={
                "max_feed_duration_secs": self.limits.seconds,
                "max_memory": self.limits.memory_mb << 20,
                "max_suspensions": 2**31,  # Calls are counted here, for each snippet.
            },
            os_policy={
                "datetime": datetime.fromtimestamp(NOW, UTC),
                "sleep": "zero",
                "random_start": {"seed": self.seed},
            },
        ).__enter__()

    def _stop(self) -> None:
        self._worker.__exit__(None, None, None)

    def _run(self, code: str, inputs: dict[str, Any]) -> Result:
        import pydantic_monty as monty

        printed, self._exits = "", self._exits or "SystemExit" in code

        def keep(stream: str, text: str) -> None:
            nonlocal printed
            printed += text[: self.limits.output + 1 - len(printed)]

        functions = {name: _on_plain_data(name, function) for name, function in self.functions.items()}
        try:
            snapshot = self._worker.feed_start(
                code, inputs=inputs, external_lookup=functions, print_callback=keep
            )
            while not isinstance(snapshot, monty.MontyComplete):
                self._time_left()
                if isinstance(snapshot, monty.FunctionSnapshot):
                    self._count_call()
                snapshot = snapshot.resume_auto()
            return Result("ok", printed, unpack(pack(snapshot.output)))
        except monty.MontyCrashedError as crash:
            raise self._too_slow() if crash.timed_out else LimitReached("the interpreter ended") from None
        except monty.MontyError as failure:
            error = describe(failure.exception())
        except (TypeError, ValueError, RecursionError) as unfit:
            error = describe(unfit)
        if error.startswith("MemoryError"):
            raise self._too_large()
        if error.startswith("TimeoutError: feed time limit"):
            raise self._too_slow()
        if self._exits and "exceptions can only be called with" in error:
            error = "SystemExit"  # Monty cannot give it a number, but leaving is a failure in any Python.
        return Result("unsupported" if _is_unsupported(error) else "error", printed, error=error)


def _on_plain_data(name: str, function: Callable[..., Any]) -> Callable[..., Any]:
    def call(*arguments: Any, **keywords: Any) -> Any:
        arguments, keywords = unpack(pack((arguments, keywords)))
        return function(*arguments, **keywords)

    call.__name__ = name  # Monty finds a function again by its name.
    return call


@cache
def _pool(seconds: float) -> Any:
    import pydantic_monty as monty

    pool = monty.Monty(
        max_processes=4096,  # Each live session has a worker, and must not wait for another's.
        request_timeout=PATIENCE * seconds + 1,
        execution_clock="cpu" if sys.platform == "linux" else "wall",
    ).__enter__()
    atexit.register(pool.__exit__, None, None, None)
    return pool


def _is_unsupported(error: str) -> bool:
    """Tell whether an error means that Monty lacks a feature or a name that CPython has."""
    if re.match(r"\w+: (The monty syntax parser|Monty does not|Internal error in monty)", error):
        return True
    if error == "TypeError: 'list' object is not an iterator":  # Its generator expressions are lists.
        return True
    if match := re.match(r"ModuleNotFoundError: No module named '(\w+)", error):
        return match[1] in sys.stdlib_module_names
    if match := re.match(r"NameError: name '(\w+)' is not defined", error):
        return match[1] not in NEVER_RIGHT and hasattr(builtins, match[1])
    match = re.match(
        r"AttributeError: [\w ]*'(?:\w+\.)*(?P<owner>\w+)'(?: object)? has no attribute '(?P<name>\w+)'",
        error,
    ) or re.match(r"ImportError: cannot import name '(?P<name>\w+)' from '(?P<owner>\w+)'", error)
    if not match or match["name"] in NEVER_RIGHT:
        return False
    return any(hasattr(owner, match["name"]) for name, owner in _owners() if name == match["owner"])


@cache
def _owners() -> list[tuple[str, object]]:
    modules = [importlib.import_module(name) for name in MODULES]
    kinds = [kind for module in modules for kind in vars(module).values() if isinstance(kind, type)]
    owners: list[Any] = [*modules, *kinds]
    return [(owner.__name__, owner) for owner in owners]
