"""Finding the code in a model's reply. It is parsed here, and never run."""

import ast
import re
import textwrap
import threading
import warnings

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
