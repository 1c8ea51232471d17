"""Methods for an answer, often code, that is improved turn by turn."""

import re


def code_spans(text: str) -> list[tuple[int, int]]:
    """Where the code is in an action: in its fenced blocks, or else all of it."""
    return [block.span(1) for block in re.finditer(r"```.*\n((?s:.*?))```", text)] or [(0, len(text))]
