"""The interface that both sandboxes implement."""

import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, Literal, Self

PATIENCE = 4  # Wall-clock seconds for each CPU second, so that a busy machine fails no good code.
NOW = 1_735_689_600  # It is always the start of 2025.


@dataclass(frozen=True, slots=True)
class Limits:
    """A sandbox's resource limits. Time, output and calls are counted for each snippet."""

    seconds: float = 2.0
    memory_mb: int = 256
    output: int = 2000
    """The most characters of output. The rest is cut, with a note."""
    calls: int = 100_000
    """The most calls to host functions."""
    scratch_mb: int = 16


@dataclass(frozen=True, slots=True)
class Result:
    """How a snippet ended. `unsupported` means that it needs a part of Python that the sandbox lacks."""

    status: Literal["ok", "error", "limit", "unsupported"]
    output: str = ""
    value: Any = None
    """The value of a final expression, as plain data."""
    error: str = ""
    """The exception, such as `KeyError: 'a'`."""


class LimitReached(Exception):
    """A limit was exceeded, and the interpreter must be restarted."""


class Session(ABC):
    """An interpreter that keeps its variables between snippets, until one of them reaches a limit.

    The code can call `functions`, which run here, on plain data. What they raise is raised in the code.
    """

    dialect: ClassVar[str]
    """A sentence for the prompt that says which Python the sandbox runs."""
    is_cpython: ClassVar[bool]
    """In CPython, a host function that the code has called may itself call `run`."""

    def __init__(
        self,
        functions: Mapping[str, Callable[..., Any]] | None = None,
        limits: Limits | None = None,
        seed: int = 0,
    ) -> None:
        self.check()
        self.functions, self.limits, self.seed = dict(functions or {}), limits or Limits(), seed
        self._live = False

    @staticmethod
    @abstractmethod
    def check() -> None:
        """Raise a `SaltusError` unless this sandbox works on this machine."""

    @staticmethod
    @abstractmethod
    def lacks(error: str) -> bool:
        """Tell whether an error, such as `KeyError: 'a'`, comes from a feature that this sandbox lacks."""

    def run(self, code: str, inputs: Mapping[str, Any] | None = None) -> Result:
        """Run a snippet, with `inputs` as variables."""
        if not self._live:
            self._start()
            self._live = True
        self._deadline, self._calls = time.monotonic() + PATIENCE * self.limits.seconds, 0
        try:
            result = self._run(code.encode(errors="replace").decode(), dict(inputs or {}))
        except LimitReached as limit:
            self.close()
            return Result("limit", error=f"Stopped: {limit}.")
        return Result(result.status, self.cut(result.output), result.value, self.cut(result.error))

    def cut(self, text: str) -> str:
        limit = self.limits.output
        text = text if len(text) <= limit else f"{text[:limit]}\n[cut at {limit} characters]"
        return text.encode(errors="replace").decode()  # No tokenizer takes a lone surrogate.

    def close(self) -> None:
        if self._live:
            self._live = False
            self._stop()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *raised: object) -> None:
        self.close()

    def _time_left(self) -> float:
        if (left := self._deadline - time.monotonic()) <= 0:
            raise self._too_slow()
        return left

    def _count_call(self) -> None:
        self._calls += 1
        if self._calls > self.limits.calls:
            raise LimitReached(f"over {self.limits.calls} calls")

    def _too_slow(self) -> LimitReached:
        return LimitReached(f"over the time limit of {self.limits.seconds:g} s")

    def _too_large(self) -> LimitReached:
        return LimitReached(f"over the memory limit of {self.limits.memory_mb} MB")

    @abstractmethod
    def _start(self) -> None: ...

    @abstractmethod
    def _run(self, code: str, inputs: dict[str, Any]) -> Result: ...

    @abstractmethod
    def _stop(self) -> None: ...


def shown(value: object) -> str:
    try:
        return repr(value)
    except ValueError:  # Python refuses to write an integer of thousands of digits.
        return "(too long to show)"
