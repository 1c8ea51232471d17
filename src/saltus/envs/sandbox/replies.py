"""Finding the code in a model's reply. It is parsed here, and never run."""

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
    """The blocks fenced as Python, or as nothing. The last may be unclosed."""
    blocks = FENCED.findall(reply)
    return [code for tag, code in blocks if tag.lower() in ("", "py", "python", "python3") and code.strip()]


def is_code(text: str) -> bool:
    """Whether bare text is Python. A lone word or number parses too, but is prose."""
    tree = parse(text)
    return tree is not None and any(
        isinstance(node, ast.Call) or (isinstance(node, ast.stmt) and not isinstance(node, ast.Expr))
        for node in ast.walk(tree)
    )


def code_in(reply: str) -> str | None:
    """All the fenced blocks as one, or else the whole reply if it is Python."""
    if blocks := fenced(reply):
        return "\n".join(textwrap.dedent(block).strip() for block in blocks)
    return bare if is_code(bare := textwrap.dedent(reply).strip().strip("`")) else None


def bound_names(statement: ast.stmt) -> set[str]:
    """The names that a definition or an assignment binds."""
    match statement:
        case ast.FunctionDef() | ast.AsyncFunctionDef() | ast.ClassDef():
            return {statement.name}
        case ast.Assign(targets=targets):
            return {target.id for target in targets if isinstance(target, ast.Name)}
        case ast.AnnAssign(target=ast.Name(id=name)):
            return {name}
    return set()


def without_examples(block: str, names: Collection[str], kept: Collection[str] = ()) -> str:
    """What a block adds to a solution that defines `names`, and whose own `kept` names it may not replace.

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
