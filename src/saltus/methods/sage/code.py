"""Finding skills in a model's code, and instrumenting them to record their use. Nothing is run here."""

import ast
import builtins
from collections.abc import Iterable
from contextlib import suppress

from saltus.envs.sandbox.replies import parse

MAX_DEPTH, MAX_BITS = 150, 14_000


def functions_in(code: str) -> dict[str, str]:
    """Return each top-level function whose definition has no side effect, with its imports and constants."""
    body = _body(code)
    functions, preamble = {}, _preamble(body)
    for node in body:
        if isinstance(node, ast.FunctionDef) and _is_inert(node) and not hasattr(builtins, node.name):
            source = ast.get_source_segment(code, node) or ast.unparse(node)
            used = names_in(source) - {arg.arg for arg in ast.walk(node.args) if isinstance(arg, ast.arg)}
            needed = dict.fromkeys(line for name, line in preamble.items() if name in used)
            functions[node.name] = "\n".join([*needed, source])
    return functions


def preamble_of(code: str) -> str:
    """Return the code's imports and literal constants."""
    return "".join(f"{line}\n" for line in dict.fromkeys(_preamble(_body(code)).values()))


def _preamble(body: list[ast.stmt]) -> dict[str, str]:
    lines: dict[str, str] = {}
    for node in body:
        match node:
            case ast.Import(names) | ast.ImportFrom(names=names):
                lines |= dict.fromkeys(map(_bound_by, names), ast.unparse(node))
            case ast.Assign([ast.Name(name)], value) if _is_literal(value):
                lines[name] = ast.unparse(node)
    return lines


def _body(code: str) -> list[ast.stmt]:
    tree = parse(code)
    return tree.body if tree and _can_be_written(tree) else []


def _can_be_written(tree: ast.AST) -> bool:
    """Say whether `ast.unparse` can write the tree. Python parses deeper code and longer numbers."""
    level = [tree]
    for _ in range(MAX_DEPTH):
        constants = (node.value for node in level if isinstance(node, ast.Constant))
        if any(isinstance(value, int) and value.bit_length() > MAX_BITS for value in constants):
            return False
        level = [child for node in level for child in ast.iter_child_nodes(node)]
        if not level:
            return True
    return False


def names_in(code: str, *, outside_functions: bool = False) -> set[str]:
    statements = [
        node for node in _body(code) if not (outside_functions and isinstance(node, ast.FunctionDef))
    ]
    return {node.id for top in statements for node in ast.walk(top) if isinstance(node, ast.Name)}


def traceable(sources: Iterable[str], trace_name: str) -> str:
    """Return code that defines the functions so that each, when it runs, adds its name to `trace_name`."""
    lines = [f"{trace_name} = set()"]
    for node in (node for source in sources for node in _body(source)):
        if not isinstance(node, ast.FunctionDef):
            # A module that the sandbox lacks should fail the skill when it is used, and not the episode.
            lines.append(f"try:\n    {ast.unparse(node)}\nexcept Exception:\n    pass")
            continue
        node.returns = None
        for argument in ast.walk(node.args):
            if isinstance(argument, ast.arg):
                argument.annotation = None
        node.body.insert(0, _body(f"{trace_name}.add({node.name!r})")[0])
        lines.append(ast.unparse(node))
    return "\n".join(lines)


def _is_inert(function: ast.FunctionDef) -> bool:
    defaults = filter(None, [*function.args.defaults, *function.args.kw_defaults])
    return not function.decorator_list and all(map(_is_literal, defaults))


def _is_literal(node: ast.expr) -> bool:
    with suppress(ValueError, TypeError, RecursionError):
        ast.literal_eval(node)
        return True
    return False


def _bound_by(alias: ast.alias) -> str:
    return alias.asname or alias.name.partition(".")[0]
