"""Finding the code in an action, for estimators that compare programs."""

import re


def code_spans(text: str) -> list[tuple[int, int]]:
    """Return the start and end of each fenced code block, or of the whole text if it has none."""
    return [block.span(1) for block in re.finditer(r"```.*\n((?s:.*?))```", text)] or [(0, len(text))]
