"""Finding skills in a model's code, and making them tell when they run. Nothing is executed here."""

import ast
import builtins
from collections.abc import Iterable
from contextlib import suppress

from saltus.envs.sandbox.replies import parse


def functions_in(code: str) -> dict[str, str]:
    """Each top-level function whose definition can have no effect, with the imports that it uses."""
    body = tree.body if (tree := parse(code)) else []
    imports = [node for node in body if isinstance(node, ast.Import | ast.ImportFrom)]
    found = {}
    for node in body:
        if isinstance(node, ast.FunctionDef) and _is_inert(node) and not hasattr(builtins, node.name):
            source = ast.get_source_segment(code, node) or ast.unparse(node)
            used = names_in(source)
            needed = [line for line in imports if any(_bound_by(alias) in used for alias in line.names)]
            found[node.name] = "\n".join([*map(ast.unparse, needed), source])
    return found


def imports_in(code: str) -> str:
    body = tree.body if (tree := parse(code)) else []
    return "".join(f"{ast.unparse(n)}\n" for n in body if isinstance(n, ast.Import | ast.ImportFrom))


def names_in(code: str, *, outside_functions: bool = False) -> set[str]:
    body = tree.body if (tree := parse(code)) else []
    statements = [node for node in body if not (outside_functions and isinstance(node, ast.FunctionDef))]
    return {node.id for top in statements for node in ast.walk(top) if isinstance(node, ast.Name)}


def marked(sources: Iterable[str], register: str) -> str:
    """Code that defines the functions so that each, when it runs, adds its name to the set `register`."""
    lines = [f"{register} = set()"]
    for node in (node for source in sources for node in ast.parse(source).body):
        if not isinstance(node, ast.FunctionDef):
            # A module that the sandbox lacks should fail the skill when it is used, and not the episode.
            lines.append(f"try:\n    {ast.unparse(node)}\nexcept Exception:\n    pass")
            continue
        node.returns = None
        for argument in ast.walk(node.args):
            if isinstance(argument, ast.arg):
                argument.annotation = None
        node.body.insert(0, ast.parse(f"{register}.add({node.name!r})").body[0])
        lines.append(ast.unparse(node))
    return "\n".join(lines)


def _is_inert(function: ast.FunctionDef) -> bool:
    with suppress(ValueError, TypeError):
        for default in filter(None, [*function.args.defaults, *function.args.kw_defaults]):
            ast.literal_eval(default)
        return not function.decorator_list
    return False


def _bound_by(alias: ast.alias) -> str:
    return alias.asname or alias.name.partition(".")[0]
