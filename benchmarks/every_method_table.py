"""The figures of every_method.py, as a table and as a paragraph for each method's README."""

import re
import textwrap
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from intervals import difference, points
from records import Row

from saltus import registry
from saltus.credit.contract import Floats

HEADINGS = ("Method", "Task", "Model", "Start, %", "End, %", "Gain", "Base", "Base, %", "Over it", "Steps")
PAGE = Path(__file__).with_name("methods.md")
OPENING = "On its demo,"
"""A README's generated paragraph opens with these words."""


@dataclass(frozen=True)
class Result:
    """A method's record on each seed, and those of its base."""

    name: str
    base: str | None
    runs: Sequence[Row]
    base_runs: Sequence[Row] = ()

    def cells(self) -> dict[str, str]:
        start, end = _column(self.runs, "start"), _column(self.runs, "end")
        demo = registry.entries()[self.name].tables["demo"]
        cells = [f"`{self.name}`", f"`{demo.get('extends') or demo['env']['name']}`"]
        cells.append(self.runs[0]["model"].rpartition("/")[2].removesuffix("-Instruct"))
        cells += [f"{100 * start.mean():.1f}", f"{100 * end.mean():.1f}", points(difference(end, start), "+")]
        if self.base:
            base_end, base_steps = _column(self.base_runs, "end"), _column(self.base_runs, "steps").sum()
            cells += [f"`{self.base}`", f"{100 * base_end.mean():.1f}"]
            cells.append(points(difference(end, base_end), "+"))
            cells.append(f"{_column(self.runs, 'steps').sum() / base_steps:.1f}x" if base_steps else "")
        return dict(zip(HEADINGS, cells + [""] * (len(HEADINGS) - len(cells)), strict=True))


def _column(runs: Sequence[Row], key: str) -> Floats:
    return np.array([run[key] for run in runs], float)


def table(results: Sequence[Result]) -> str:
    rows = [HEADINGS, ["---"] * len(HEADINGS), *(result.cells().values() for result in results)]
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)


def paragraph(cells: dict[str, str]) -> str:
    model = "the tiny model" if cells["Model"] == "tiny" else cells["Model"]
    text = f"{OPENING} {cells['Task']}, {model} goes from {cells['Start, %']}% to **{cells['End, %']}%**."
    if cells["Base"]:
        text += f" {cells['Base']} ends at {cells['Base, %']}%: a difference of {cells['Over it']}."
    return textwrap.fill(f"{text} See [every method](../../../../benchmarks/methods.md).", 120)


def publish(results: Sequence[Result]) -> None:
    """Write the results into the page of the table, and at the top of each README's section "Result"."""
    page = PAGE.read_text(encoding="utf-8")
    lines = [*page.splitlines(), *table(results).splitlines()]
    rows = {line.split("`")[1]: line for line in lines if line.startswith("| `")}
    text = "\n".join([table([]), *sorted(rows.values())])
    PAGE.write_text(f"{page.partition('| Method |')[0]}{text}\n", encoding="utf-8")
    for result in results:
        readme = registry.entries()[result.name].path.with_name("README.md")
        top, heading, rest = readme.read_text(encoding="utf-8").partition("## Result\n\n")
        rest = re.sub(rf"\A{OPENING}.*?(\n\n|\Z)", "", rest, flags=re.DOTALL)
        text = f"{top}{heading}{paragraph(result.cells())}\n\n{rest}"
        readme.write_text(f"{text.rstrip()}\n", encoding="utf-8")
