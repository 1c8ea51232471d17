"""An RPC bridge that lets tests in one interpreter use a solution in another as if it were local.

Both interpreters run this file, so it needs only the standard library. Data is copied. Anything else stays
where it is, and the other side gets a `Remote`, which equals no data: a solution cannot lie about equality.
"""

import ast
import builtins
import importlib
import operator
import sys
from collections import Counter, OrderedDict, defaultdict, deque, namedtuple
from collections.abc import Callable
from typing import Any

SEQUENCES = {kind.__name__: kind for kind in (tuple, set, frozenset, deque, bytearray)}
MAPPINGS: dict[str, Any] = {kind.__name__: kind for kind in (Counter, OrderedDict, defaultdict, dict)}
TYPES = {kind.__name__: kind for kind in (bool, int, float, complex, str, bytes, list, tuple, set, dict)}
MUTABLE = (list, dict, set, deque, bytearray)
# Immutable values of the standard library, each with the method that makes one from its text.
TEXTUAL = {
    **{("fractions", "Fraction"): None, ("decimal", "Decimal"): None, ("uuid", "UUID"): None},
    **{("datetime", name): "fromisoformat" for name in ("datetime", "date", "time")},
    **{("pathlib", name): None for name in ("PosixPath", "PurePosixPath")},
}
VIEWS = {
    "dict_keys": lambda keys: dict.fromkeys(keys).keys(),
    "dict_items": lambda items: dict(items).items(),
}
OPERATIONS: dict[str, Callable[..., Any]] = {
    **{"call": lambda function, arguments, keywords: function(*arguments, **keywords)},
    **{"iter": iter, "next": next, "len": len, "bool": bool, "str": str, "repr": repr, "hash": hash},
    **{"getitem": operator.getitem, "setitem": operator.setitem, "delitem": operator.delitem},
    **{"getattr": getattr, "setattr": setattr, "instancecheck": lambda kind, item: isinstance(item, kind)},
    **{"enter": lambda item: item.__enter__(), "exit": lambda item, *_: item.__exit__(None, None, None)},
}
COMPARISONS = ("eq", "lt", "le", "gt", "ge")
OPERATORS = ("contains", "add", "sub", "mul", "truediv", "floordiv", "mod", "matmul", "pow", "neg", "abs")
OPERATIONS |= {name: getattr(operator, name) for name in (*COMPARISONS, *OPERATORS)}
_METHODS_OF_DATA = {name for kind in (str, list, dict, set, int, float) for name in dir(kind)}


class Remote:
    """A proxy for an object in the other interpreter."""

    _bridge: "Bridge"
    _number: int

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        return self._bridge.call(self, arguments, keywords)

    def __getattr__(self, name: str) -> Any:
        # Or an object could pass for a string, and answer `startswith` with True whatever is asked.
        if name.startswith("__") or (name in _METHODS_OF_DATA and not self._bridge.has_classes):
            raise AttributeError(name)
        return self._bridge.ask("getattr", self, name)

    def __setattr__(self, name: str, value: Any) -> None:
        self._bridge.ask("setattr", self, name, value)


def _forwarded(name: str) -> Callable[..., Any]:
    def method(self: Remote, *others: Any) -> Any:
        if name in COMPARISONS and not (isinstance(others[0], Remote) and self._bridge.has_classes):
            return NotImplemented
        if name == "contains" and not self._bridge.has_classes:
            return any(item == others[0] for item in self)  # type: ignore[attr-defined]
        if name in OPERATORS and not self._bridge.has_classes:
            return NotImplemented
        result = self._bridge.ask(name, self, *(() if name == "exit" else others))
        return None if name == "exit" else result  # It may not swallow a failed assertion.

    return method


for _name in OPERATIONS.keys() - {"call", "getattr", "setattr"}:
    setattr(Remote, f"__{_name}__", _forwarded(_name))


class Bridge:
    """One end of the bridge. `send` takes a request to the other end's `serve`, and returns its reply.

    `has_classes` says that the task is to write classes, whose operators and methods the tests may then use.
    """

    def __init__(
        self, variables: dict[str, Any], send: Callable[[Any], Any], is_tests: bool, has_classes: bool
    ) -> None:
        self.variables, self.send, self.is_tests, self.has_classes = variables, send, is_tests, has_classes
        self._shared: dict[int, int] = {}  # From an object's id to its place in the list.
        self._objects: list[Any] = []
        self._remotes: dict[int, Remote] = {}
        self._last_call: tuple[Any, ...] | None = None
        self._postponed: list[tuple[Any, Any]] | None = None

    def run_tests(self, helpers: str, tests: str, names: list[str]) -> None:
        exec(helpers, self.variables)
        self.variables |= {name: self._remote(-1 - i, name) for i, name in enumerate(names)}
        tree = ast.fix_missing_locations(_Assertions().visit(ast.parse(tests)))
        exec(compile(tree, "<tests>", "exec"), self.variables)

    def describe_last_call(self) -> list[str] | None:
        """Return the name, the arguments and the result of the last call to the solution."""
        if not self._last_call:
            return None
        name, request, reply = self._last_call
        arguments, keywords = self.decode(request)
        given = [*map(_shown, arguments), *(f"{key}={_shown(value)}" for key, value in keywords.items())]
        ending = f"returned {_shown(self.decode(reply[1]))}" if reply and reply[0] == "ok" else "failed"
        return [name, ", ".join(given), ending]

    def asserting(self, begins: bool) -> None:
        """Mark the start or the end of an assertion, inside which changes to arguments are postponed.

        Otherwise a function that empties its list would pass `assert f(xs) == sorted(xs)`.
        """
        changes, self._postponed = self._postponed or [], [] if begins else None
        for argument, changed in changes:
            _overwrite(argument, changed)

    def call(self, function: Remote, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
        request, name = self.encode([arguments, keywords]), vars(function)["__name__"]
        self._last_call = name, request, None
        reply = self.send(["call", [self.encode(function), *request]])
        self._last_call = name, request, reply
        result = self._result(reply)
        for i, encoded in reply[2]:
            argument, changed = [*arguments, *keywords.values()][i], self.decode(encoded)
            if self._postponed is None or result is None:
                _overwrite(argument, changed)
            else:
                self._postponed.append((argument, changed))
        return result

    def ask(self, operation: str, *operands: Any) -> Any:
        return self._result(self.send([operation, self.encode(list(operands))]), operation == "next")

    def serve(self, request: Any) -> list[Any]:
        operation, encoded = request
        try:
            target, *others = self.decode(encoded)
            if self.is_tests and id(target) not in self._shared:
                raise TypeError("a solution may use only what the tests have given it")
            if self.is_tests and operation.endswith("attr") and not _is_public(target, others[0]):
                raise AttributeError(others[0])
            arguments = [*others[0], *others[1].values()] if operation == "call" else []
            before = {i: self.encode(item) for i, item in enumerate(arguments) if isinstance(item, MUTABLE)}
            result = self.encode(OPERATIONS[operation](target, *others))
            after = {i: self.encode(arguments[i]) for i in before}
            return ["ok", result, [[i, after[i]] for i in before if after[i] != before[i]]]
        except MemoryError:
            raise
        except BaseException as error:
            return ["raised", [[kind.__module__, kind.__name__] for kind in type(error).__mro__], str(error)]

    def _result(self, reply: Any, may_stop: bool = False) -> Any:
        if reply[0] == "ok":
            return self.decode(reply[1])
        _, lineage, message = reply
        known = [kind for module, name in lineage if (kind := self._exception(module, name, may_stop))]
        bases = [
            kind
            for kind in known
            if not any(other is not kind and issubclass(other, kind) for other in known)
        ]
        # Without calling its constructor, which may want anything.
        members = {"__init__": lambda *_: None, "__str__": lambda _: message}
        raise type(lineage[0][1], tuple(dict.fromkeys(bases)) or (RuntimeError,), members)(message)

    def _exception(self, module: str, name: str, may_stop: bool) -> type[Exception] | None:
        """Find this side's class of that name, unless raising it could silently end a loop or a test."""
        scope = self.variables if module == "__main__" else vars(sys.modules.get(module, builtins))
        kind = scope.get(name)
        if isinstance(kind, type) and issubclass(kind, Exception):
            quiet = issubclass(kind, StopIteration | StopAsyncIteration) and not may_stop
            return None if quiet or kind.__module__.startswith("unittest") else kind
        return None

    def encode(self, value: Any) -> Any:
        """Leave numbers, text and lists as they are, and encode all else as a tuple with a type tag."""
        kind = type(value)
        if isinstance(value, Remote):
            return ("yours", value._number, vars(value)["__name__"])
        if value is None or isinstance(value, int | float | complex | str | bytes):
            return value
        if isinstance(value, list):
            return list(map(self.encode, value))
        if isinstance(value, tuple) and hasattr(value, "_fields"):
            return ("namedtuple", kind.__name__, list(value._fields), self.encode(list(value)))
        if name := next((name for name, known in MAPPINGS.items() if isinstance(value, known)), None):
            factory = getattr(value, "default_factory", None)
            return (name, self.encode(list(map(list, value.items()))), self.encode(factory))
        if name := next((name for name, known in SEQUENCES.items() if isinstance(value, known)), None):
            return (name, self.encode(list(value)))
        if kind.__name__ in VIEWS:
            return (kind.__name__, self.encode(list(value)))
        if kind is range or kind is slice:
            return (kind.__name__, self.encode([value.start, value.stop, value.step]))
        if (place := (kind.__module__.partition(".")[0], kind.__name__)) in TEXTUAL:
            return ("text", place, str(value))
        if place == ("datetime", "timedelta"):
            return ("timedelta", [value.days, value.seconds, value.microseconds])
        if place == ("builtins", "coroutine"):
            return ("awaited", self.encode(importlib.import_module("asyncio").run(value)))
        if kind is type and value in TYPES.values():
            return ("type", value.__name__)
        if id(value) not in self._shared:
            self._shared[id(value)] = len(self._objects)
            self._objects.append(value)
        return ("mine", self._shared[id(value)], str(getattr(value, "__name__", kind.__name__)))

    def decode(self, encoded: Any) -> Any:
        if isinstance(encoded, list):
            return list(map(self.decode, encoded))
        match encoded:
            case ("yours", number, name) if number < 0 and not self.is_tests:
                if name not in self.variables:
                    raise NameError(f"name {name!r} is not defined")
                return self.variables[name]
            case ("yours", number, _):
                return self._objects[number]
            case ("mine", number, name):
                return self._remote(number, name)
            case ("namedtuple", name, fields, items):
                return namedtuple(name, fields, rename=True)(*self.decode(items))
            case ("defaultdict", items, factory):
                return defaultdict(self.decode(factory), self.decode(items))
            case (name, items, _) if name in MAPPINGS:
                return MAPPINGS[name](dict(self.decode(items)))
            case (name, items) if maker := (SEQUENCES | VIEWS | {"awaited": _awaited}).get(name):
                return maker(self.decode(items))
            case ("range" | "slice" as name, bounds):
                return getattr(builtins, name)(*self.decode(bounds))
            case ("text", (module, name), text) if (module, name) in TEXTUAL:
                kind, method = getattr(importlib.import_module(module), name), TEXTUAL[module, name]
                return getattr(kind, method)(text) if method else kind(text)
            case ("timedelta", parts):
                return importlib.import_module("datetime").timedelta(*parts)
            case ("type", name):
                return TYPES[name]
        return encoded

    def _remote(self, number: int, name: str) -> Remote:
        """Return the proxy for a number. A negative one stands for the solution's variable of that name."""
        if number not in self._remotes:
            self._remotes[number] = Remote()
            vars(self._remotes[number]).update(_bridge=self, _number=number, __name__=name)
        return self._remotes[number]


class _Assertions(ast.NodeTransformer):
    def visit_Assert(self, node: ast.Assert) -> list[ast.stmt]:
        begin, end = ast.parse("_bridge.asserting(True); _bridge.asserting(False)").body
        return [begin, node, end]


def _is_public(target: Any, name: str) -> bool:
    """Tell whether a solution may use this attribute of a test's object. A frame would reveal the tests."""
    return not name.startswith("_") and type(target).__module__ != "builtins"


def _overwrite(target: Any, source: Any) -> None:
    if isinstance(target, MUTABLE):
        target.clear()
        (target.update if isinstance(target, dict | set) else target.extend)(source)


async def _awaited(value: Any) -> Any:
    return value


def _shown(value: Any) -> str:
    try:
        return f"<{vars(value)['__name__']}>" if isinstance(value, Remote) else repr(value)
    except Exception:  # Python refuses to write an integer of thousands of digits.
        return "(too long to show)"
