"""The program that runs inside bubblewrap, and its serialisation. It needs only the standard library."""

import ast
import builtins
import io
import json
import os
import random
import sys
import time
from collections.abc import Callable
from typing import Any

MAX_DATA = 1_000_000  # Items and characters in one value.
CONTAINERS = {kind.__name__: kind for kind in (list, tuple, set, frozenset, dict)}


def pack(value: Any) -> Any:
    """Serialise plain data as JSON. No object with its own methods can cross, so none can fake equality."""
    room = MAX_DATA

    def walk(item: Any) -> Any:
        nonlocal room
        room -= 1 + (len(item) if isinstance(item, str | bytes) else 0)
        room -= item.bit_length() // 8 if isinstance(item, int) else 0
        if room < 0:
            raise ValueError(f"a value of over {MAX_DATA} items cannot leave the sandbox")
        if isinstance(item, int) and item.bit_length() > 64:
            return ["int", hex(item)]
        if item is None or isinstance(item, int | float | str):
            return item
        if isinstance(item, bytes):
            return ["bytes", item.hex()]
        if isinstance(item, complex):
            return ["complex", [item.real, item.imag]]
        for name, kind in CONTAINERS.items():
            if isinstance(item, kind):
                return [name, [walk(part) for part in (item.items() if isinstance(item, dict) else item)]]
        raise TypeError("only plain data can leave the sandbox")

    return walk(value)


def unpack(packed: Any) -> Any:
    match packed:
        case ["int", digits]:
            return int(digits, 16)
        case ["bytes", digits]:
            return bytes.fromhex(digits)
        case ["complex", parts]:
            return complex(*parts)
        case [name, parts]:
            return CONTAINERS[name](map(unpack, parts))
    return packed


def describe(error: BaseException) -> str:
    return f"{type(error).__name__}: {error}".removesuffix(": ")


def revive(description: str) -> Exception:
    """Rebuild an exception from its description, except `StopIteration`, which would quietly end a loop."""
    name, _, message = description.partition(": ")
    kind = getattr(builtins, name, None)
    usable = isinstance(kind, type) and issubclass(kind, Exception)
    if usable and not name.startswith(("Stop", "Unicode", "ExceptionGroup")):
        return kind(message)  # type: ignore[misc]
    return RuntimeError(description)


class _Output(io.StringIO):
    def __init__(self, limit: int) -> None:
        super().__init__()
        self.limit = limit

    def write(self, text: str) -> int:
        super().write(text[: max(0, self.limit + 1 - self.tell())])
        return len(text)


def _serve(names: list[str], seconds: float, memory: int, output: int, seed: int, now: int) -> None:
    import resource
    import signal

    reader, writer = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(0), "wb")
    for stream in range(3):
        os.dup2(os.open(os.devnull, os.O_RDWR), stream)
    for kind, limit in ("AS", memory), ("FSIZE", memory), ("NOFILE", 32), ("CORE", 0):
        resource.setrlimit(getattr(resource, f"RLIMIT_{kind}"), (limit, limit))
    random.seed(seed)
    vars(time).update(time=lambda: float(now), time_ns=lambda: now * 10**9, sleep=lambda _: None)

    def ask(*message: Any) -> Any:
        writer.write(json.dumps(message).encode() + b"\n")
        writer.flush()
        return json.loads(reader.readline())

    def on_host(name: str) -> Callable[..., Any]:
        def call(*arguments: Any, **keywords: Any) -> Any:
            value, error = run_snippets("call", name, pack((arguments, keywords)))
            if error:
                raise revive(error)
            return unpack(value)

        return call

    def run_snippets(*message: Any) -> list[Any]:
        """Send a message, and run the snippets that the host sends until it answers."""
        while (request := ask(*message))[0] == "run":
            outer = sys.stdout
            sys.stdout = sys.stderr = printed = _Output(output)
            # SIGPROF kills the process. Code that disarms it meets the host's timeout.
            signal.setitimer(signal.ITIMER_PROF, seconds)
            try:
                variables.update(unpack(request[2]))
                value = _evaluate(request[1], variables)
                message = ("ok", printed.getvalue(), value)
            except MemoryError:
                message = ("memory",)
            except BaseException as error:
                message = ("error", printed.getvalue(), describe(error)[: output + 1])
            sys.stdout = sys.stderr = outer
        return request[1:]

    main = sys.modules["__main__"] = type(sys)("__main__")
    variables = vars(main)
    variables.update({name: on_host(name) for name in names})
    run_snippets("ready")


def _evaluate(code: str, variables: dict[str, Any]) -> Any:
    tree = ast.parse(code, "<code>")
    last = tree.body.pop() if tree.body and isinstance(tree.body[-1], ast.Expr) else None
    exec(compile(tree, "<code>", "exec"), variables)
    if not isinstance(last, ast.Expr):
        return None
    return pack(eval(compile(ast.Expression(last.value), "<code>", "eval"), variables))


if __name__ == "__main__":
    _serve(*json.loads(sys.argv[1]))
