"""`saltus methods`"""

import json
import shutil
import sys
import textwrap
from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import TYPE_CHECKING

from saltus.cli.options import AsJson, Repeated, names
from saltus.errors import SaltusError
from saltus.parts import near_miss

if TYPE_CHECKING:
    from saltus.report.catalogue import Row

HOW_TO_GO_ON = """\
saltus methods NAME     one method's page, with a command that tries it
saltus methods WORDS    search; or filter, as in --needs critic or --without expert"""


def methods(*words: str, needs: Repeated = (), without: Repeated = (), as_json: AsJson = False) -> None:
    """List the methods and bundled recipes, search them, or show one's page.

    Parameters
    ----------
    words
        A name, for its page. Other words are searched for in names, summaries, references and READMEs.
    needs
        Keep the methods that need this, such as critic, roles, forks, pairs or expert. May be repeated.
    without
        Keep the methods that do not need this, such as expert, rewards or groups. May be repeated.
    as_json
        Print a JSON list. Each row's `try` holds the arguments of a `saltus` command that runs it.
    """
    from saltus.report import catalogue

    everything = catalogue.rows()
    named = [row for row in everything if words == (row.name,) and not (needs or without)]
    rows = named or (catalogue.search(everything, words) if words else everything)
    if needs or without:
        from saltus.cli.method_parts import filtered

        rows = filtered(rows, names(",".join(needs)), names(",".join(without)))
    if as_json:
        print(json.dumps([row.as_json() for row in rows], indent=2, default=str))
    elif named:
        _print_page(named[0])
    elif not rows:
        nearest = None if needs or without else near_miss(" ".join(words), (row.name for row in everything))
        advice = f"did you mean {nearest!r}?" if nearest else "try fewer words or filters"
        raise SaltusError(f"no method matches; {advice}")
    else:
        print(*(_lines(rows) if words else _by_topic(rows)), "", HOW_TO_GO_ON, sep="\n")


def _print_page(row: "Row") -> None:
    """A terminal gets the page rendered, and a pipe or a file gets its Markdown."""
    from rich.console import Console
    from rich.markdown import Markdown

    from saltus.cli.method_page import page

    if sys.stdout.isatty():
        Console().print(Markdown(page(row), hyperlinks=False))
    else:
        print(page(row), end="")


def _by_topic(rows: Sequence["Row"]) -> Iterator[str]:
    """A line for each method. Other recipes are only named."""
    width = shutil.get_terminal_size().columns
    for i, (topic, members) in enumerate(groupby(rows, lambda row: row.topic)):
        group = list(members)
        yield f"\n{topic}" if i else topic
        yield from _lines([row for row in group if row.kind == "method"])
        recipes = "  ".join(row.name for row in group if row.kind != "method")
        yield from textwrap.wrap(recipes, max(width, 40), initial_indent="  ", subsequent_indent="  ")


def _lines(rows: Sequence["Row"]) -> Iterator[str]:
    """Each name with its summary. A terminal gets as much of that as fits on the line."""
    room = max(shutil.get_terminal_size().columns - 21, 20) if sys.stdout.isatty() else sys.maxsize
    for row in rows:
        yield f"  {row.name:<18} {textwrap.shorten(row.summary or '', room, placeholder='...')}"
