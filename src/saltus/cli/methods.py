"""`saltus methods`"""

import json
from collections.abc import Iterator
from dataclasses import asdict
from itertools import groupby
from typing import Annotated, Any

from cyclopts import Parameter

from saltus.cli.options import Flag


def methods(*, as_json: Annotated[Flag, Parameter(name="--json")] = False) -> None:
    """List the methods, with their sources and settings, and the other recipes, with what they need.

    Parameters
    ----------
    as_json
        Print a JSON list, and not tables.
    """
    if as_json:
        print(json.dumps(list(_entries()), indent=2))
        return
    from rich.console import Console
    from rich.table import Column, Table

    for topic, entries in groupby(_entries(), lambda entry: entry["topic"]):
        columns = Column(topic, width=18), Column("source", width=11), "what it is"
        table = Table(*columns, box=None, pad_edge=False, leading=1)
        for entry in entries:
            table.add_row(entry["name"], entry["source"], _details(entry))
        Console(markup=False).print(table, "")


def _entries() -> Iterator[dict[str, Any]]:
    """One for each name, which may be that of an estimator, of a recipe, or of both."""
    import saltus.credit
    from saltus.bundled import BUNDLED, ESTIMATORS, TOPICS, described

    estimators, recipes = {method.name: method for method in saltus.credit.methods()}, described()
    for topic in TOPICS:
        names = [name for name in estimators if name not in recipes] if topic is ESTIMATORS else []
        for name in names or topic.names.split():
            own, about = estimators.get(name), recipes.get(name, {})
            told = (asdict(own) if own else {}) | about
            yield {
                "name": name,
                "kind": topic.kind,
                "topic": topic.title,
                **{
                    key: told.get(key) or None
                    for key in ("summary", "source", "reference", "needs", "not_run")
                },
                "page": f"docs/{topic.page}.md",
                "command": topic.command if about or name in BUNDLED else None,
                "estimator": own is not None,
                "settings": told.get("settings", {}),
                "signals": told.get("signals", ()),
            }


def _details(entry: dict[str, Any]) -> str:
    settings = ", ".join(f"{key}={json.dumps(value)}" for key, value in entry["settings"].items())
    lines = {
        "": entry["summary"],
        "From: ": entry["reference"],
        "Estimator: ": entry["estimator"] and (settings or "no settings"),
        "Needs: ": entry["needs"],
        "NOT RUN: ": entry["not_run"],
        "See: ": entry["page"],
    }
    return "\n".join(label + text for label, text in lines.items() if text)
