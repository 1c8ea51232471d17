"""Static analysis of a task's tests: which names the solution must define, and how to make every test run."""

import ast
import builtins
import sys
from collections.abc import Iterator
from functools import lru_cache

from saltus.envs.sandbox.replies import bound_names, parse

_SOLUTION_PARAMETERS = ("candidate", "solution", "function", "func", "fn", "f")
_RUN_CASES = """\
for _case in __import__("unittest").defaultTestLoader.loadTestsFromTestCase({0}):
    {0}.setUpClass()
    if not getattr(getattr(_case, _case._testMethodName), "__unittest_skip__", False):
        _case.debug()"""
_RUN_METHODS = """\
for _name in [name for name in dir({0}) if name.startswith("test")]:
    _case = {0}()
    getattr(_case, "setup_method", lambda: None)()
    getattr(_case, _name)()"""


def solution_names(tests: ast.Module, solution: str | None) -> list[str]:
    """List what the tests call but do not define. A built-in counts only if `solution` redefines it."""
    replaced = {name for node in getattr(parse(solution or ""), "body", ()) for name in bound_names(node)}
    called = {n.func.id for n in ast.walk(tests) if isinstance(n, ast.Call) and isinstance(n.func, ast.Name)}
    return sorted(called - _defined(tests) - (set(dir(builtins)) - replaced))


@lru_cache(maxsize=1024)
def runnable(tests: str, names: tuple[str, ...], helpers: str) -> str:
    """Append a call to each test function and class that nothing calls, as pytest would collect them.

    Raises `ValueError` for tests that cannot run in a sandbox.
    """
    if (tree := parse(tests)) is None:
        raise ValueError("its tests are not valid Python")
    for module in _imports(tree):
        if module not in sys.stdlib_module_names:
            raise ValueError(f"its tests import {module}, and a sandbox has only the standard library")
    used = {node.id for node in ast.walk(tree) if isinstance(node, ast.Name)}
    missing = sorted(used - _defined(tree) - _defined(parse(helpers) or tree) - {*names, *dir(builtins)})
    # Tests are written to follow the solution, and so to use its imports and its exceptions.
    before = [f"import {name}" for name in missing if name in sys.stdlib_module_names]
    before += [f"class {name}(Exception): pass" for name in missing if name in _caught(tree)]
    reached = _reached(tree)
    calls = [call for node in tree.body if (call := _call_to(node, reached, used, names[0]))]
    # It would end the interpreter, whatever the results. Its cases are among the calls.
    return "\n".join([*before, tests.replace("unittest.main(", "dict("), *calls])


def _call_to(node: ast.stmt, reached: set[str], used: set[str], entry_point: str) -> str | None:
    if isinstance(node, ast.ClassDef):
        if any(ast.unparse(base).endswith("TestCase") for base in node.bases):
            return _RUN_CASES.format(node.name)
        return (
            _RUN_METHODS.format(node.name)
            if node.name.startswith("Test") and node.name not in reached
            else None
        )
    if not isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef) or node.name in reached:
        return None
    given = [*node.args.posonlyargs, *node.args.args]
    required = [parameter.arg for parameter in given[: len(given) - len(node.args.defaults)]]
    is_named = node.name.startswith("test")
    asserts = any(isinstance(inner, ast.Assert) for inner in ast.walk(node))
    if not is_named and not asserts:
        return None
    if required and not (len(required) == 1 and required[0] in (*_SOLUTION_PARAMETERS, entry_point)):
        if is_named and node.name not in used:
            raise ValueError(f"nothing calls its test {node.name}, which needs arguments; add a call")
        return None
    call = f"{node.name}({entry_point if required else ''})"
    return f'__import__("asyncio").run({call})' if isinstance(node, ast.AsyncFunctionDef) else call


def _reached(tree: ast.Module) -> set[str]:
    """Find the names that the top level uses, directly or through the functions that it uses."""
    functions = {n.name: n for n in tree.body if isinstance(n, ast.FunctionDef | ast.AsyncFunctionDef)}
    reached: set[str] = set()
    pending = [node for node in tree.body if node not in functions.values()]
    while pending:
        names = {node.id for node in ast.walk(pending.pop()) if isinstance(node, ast.Name)} - reached
        reached |= names
        pending += [functions[name] for name in names if name in functions]
    return reached


def _defined(tree: ast.Module) -> set[str]:
    defined = set()
    for node in ast.walk(tree):
        match node:
            case ast.Name(id=name, ctx=ast.Store()) | ast.arg(arg=name):
                defined.add(name)
            case ast.FunctionDef() | ast.AsyncFunctionDef() | ast.ClassDef() | ast.alias():
                defined.add(getattr(node, "asname", None) or node.name)
    return defined


def _imports(tree: ast.Module) -> Iterator[str]:
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name.partition(".")[0] for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield (node.module or ".").partition(".")[0]


def _caught(tree: ast.Module) -> set[str]:
    """Find the names in `except` clauses, and those that `assertRaises` expects."""
    expected: list[ast.expr] = []
    for node in ast.walk(tree):
        match node:
            case ast.ExceptHandler(type=ast.expr() as kinds):
                expected.append(kinds)
            case ast.Call(func=ast.Attribute(attr="assertRaises" | "assertRaisesRegex"), args=[kinds, *_]):
                expected.append(kinds)
    return {name.id for kinds in expected for name in ast.walk(kinds) if isinstance(name, ast.Name)}
