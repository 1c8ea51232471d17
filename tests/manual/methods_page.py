"""Writes docs/methods.md from `saltus methods --json`. Run it as `python tests/manual/methods_page.py`."""

import io
import json
from contextlib import redirect_stdout
from itertools import groupby
from pathlib import Path

from saltus.cli import main

PAGE = Path(__file__).parents[2] / "docs/methods.md"
OPENING = """\
# Methods

This page is what `saltus methods` prints. Do not edit it: `python tests/manual/methods_page.py` writes it.

A name is that of a bundled [recipe](recipes.md), of an [estimator](credit.md) for `credit.method`, or of
both. Each links to the page with its equations and our choices.

The source says how closely it follows its authors:

| Source | Meaning |
|---|---|
| vectors | Tests match the output of the authors' code; [credit.md](credit.md#equations) says which code. |
| code | It follows the authors' code, with no such test. |
| paper | It follows the paper. |
| description | It follows an abstract, or summaries of the paper or its code. We filled the gaps. |
| original | It is ours, or follows no one source. |
"""


def entries():
    with redirect_stdout(io.StringIO()) as printed:
        main(["methods", "--json"])
    return json.loads(printed.getvalue())


def row(entry):
    settings = [
        f"`{key}`" if value is None else f"`{key}={json.dumps(value)}`"
        for key, value in entry["settings"].items()
    ]
    sentences = {
        "": entry["summary"],
        "Needs ": entry["needs"],
        "**Not run:** ": entry["not_run"],
    }
    uses = [f"`saltus {entry['command']}`"] * bool(entry["command"])
    uses += ["`credit.method`" + (" with " + ", ".join(settings)) * bool(settings)] * entry["estimator"]
    cells = [
        f"[`{entry['name']}`]({Path(entry['page']).name})",
        " ".join(f"{label}{text.rstrip('.')}." for label, text in sentences.items() if text),
        ": ".join(filter(None, [entry["source"], entry["reference"]])),
        "; ".join(uses),
    ]
    return f"| {' | '.join(cells)} |\n"


def text():
    head = "| Name | What it is | Source | Use it in |\n|---|---|---|---|\n"
    topics = groupby(entries(), lambda entry: entry["topic"])
    return OPENING + "".join(f"\n## {topic}\n\n{head}{''.join(map(row, own))}" for topic, own in topics)


if __name__ == "__main__":
    PAGE.write_text(text(), encoding="utf-8")
