"""The pages of the manual, and the code in them."""

import re
import shlex
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).parents[2]
PATHS = {
    "README": ROOT / "README.md",
    "benchmarks": ROOT / "benchmarks/README.md",
    **{
        path.relative_to(ROOT / "docs").with_suffix("").as_posix(): path
        for path in sorted(ROOT.glob("docs/**/*.md"))
    },
}
PAGES = {name: path.read_text(encoding="utf-8") for name, path in PATHS.items()}
WRITTEN = [name for name, text in PAGES.items() if "Do not edit this page" not in text]
"""The pages that reference.py does not generate."""
FENCE = re.compile(r"^```(\w*)\n(.*?)^```$", re.MULTILINE | re.DOTALL)


class Piece(NamedTuple):
    """A fenced block, or one command of an `sh` block."""

    language: str
    text: str
    file: str | None
    """What to save it as: the name that the sentence before it ends with, as in "Save this as `mine.py`:"."""
    subject: str = ""
    """The built-in environment that a transcript would be of: the last one in a heading, or the page's."""


def pieces(page):
    for block in FENCE.finditer(PAGES[page]):
        language, text = block.groups()
        if language == "sh":
            lines = re.split(r"\n| && ", text.replace("\\\n", ""))
            commands = (shlex.join(shlex.split(line, comments=True)) for line in lines)
            yield from (Piece(language, command, None) for command in commands if command)
        else:
            before = PAGES[page][: block.start()]
            named = re.search(r"`([\w/]+\.\w+)`:\s+\Z", before)
            subjects = [page, *re.findall(r"^## `(\w+)`", before, re.MULTILINE)]
            yield Piece(language, text, named and named[1], subjects[-1])


def saved(page, file):
    return next(piece.text for piece in pieces(page) if piece.file == file)


def prose(page):
    return FENCE.sub("", PAGES[page])


def inline_commands(page):
    spans = (" ".join(span.split()) for span in re.findall(r"`([^`]+)`", prose(page)))
    return [span for span in spans if re.match(r"(saltus|make|pip|uv|python|pytest) ", span)]
