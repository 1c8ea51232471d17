"""Extracts the code from a model's reply. It is parsed here, and never run."""

import ast
import re
import textwrap
import threading
import warnings
from collections.abc import Collection
from contextlib import suppress

FENCED = re.compile(r"```(\w*)[ \t]*\r?\n(.*?)(?:^[ \t]*```|```[ \t\r]*$|\Z)", re.DOTALL | re.MULTILINE)
warnings.filterwarnings("ignore", module="<reply>")  # Such as an invalid escape in a string.
_parsing = threading.Lock()  # In Python 3.11, two threads that parse at once can raise a SystemError.


def parse(code: str) -> ast.Module | None:
    try:
        with _parsing:
            return ast.parse(code, "<reply>")
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        return None


def fenced(reply: str) -> list[str]:
    """List the blocks fenced as Python, or with no language. The last may be unclosed."""
    blocks = FENCED.findall(reply)
    return [code for tag, code in blocks if tag.lower() in ("", "py", "python", "python3") and code.strip()]


def is_code(text: str) -> bool:
    """Tell whether bare text is Python. A lone word or number parses too, but counts as prose."""
    tree = parse(text)
    return tree is not None and any(
        isinstance(node, ast.Call) or (isinstance(node, ast.stmt) and not isinstance(node, ast.Expr))
        for node in ast.walk(tree)
    )


def code_in(reply: str) -> str | None:
    """Join all the fenced blocks, or else return the whole reply if it is Python."""
    if blocks := fenced(reply):
        return "\n".join(textwrap.dedent(block).strip() for block in blocks)
    bare = textwrap.dedent(reply).strip().strip("`")
    return bare if is_code(bare) else None


def bound_names(statement: ast.stmt) -> set[str]:
    """Return the names that a definition or an assignment binds."""
    match statement:
        case ast.FunctionDef() | ast.AsyncFunctionDef() | ast.ClassDef():
            return {statement.name}
        case ast.Assign(targets=targets):
            return {target.id for target in targets if isinstance(target, ast.Name)}
        case ast.AnnAssign(target=ast.Name(id=name)):
            return {name}
    return set()


def without_examples(block: str, names: Collection[str], kept: Collection[str] = ()) -> str:
    """Return what a block adds to a solution that defines `names`, without redefining any in `kept`.

    That is all but its uses of those names. A statement that fails is skipped, since it may be a draft.
    """
    statements = []
    for statement in getattr(parse(textwrap.dedent(block)), "body", ()):
        mentioned = {node.id for node in ast.walk(statement) if isinstance(node, ast.Name)}
        defines = isinstance(statement, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef)
        is_example = not defines and not mentioned.isdisjoint([*names, "__name__"])
        is_misplaced = isinstance(statement, ast.Return) or getattr(statement, "module", "") == "__future__"
        if not (is_example or is_misplaced) and bound_names(statement).isdisjoint(kept):
            with suppress(RecursionError, ValueError):
                guarded = ast.Try(
                    [statement], [ast.ExceptHandler(ast.Name("Exception"), None, [ast.Pass()])], [], []
                )
                statements.append(ast.unparse(guarded) + "\n")
    return "".join(statements)
