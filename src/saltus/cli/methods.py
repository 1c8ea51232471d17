"""`saltus methods`"""

import json
from collections.abc import Iterator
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
    from saltus import registry
    from saltus.recipe.layers import read_tables

    estimators = {method.name: method for method in saltus.credit.methods()}
    described = [entry for entry in registry.entries().values() if "about" in entry.tables]
    for entry in sorted(described, key=lambda entry: entry.tables["about"].get("topic", "")):
        about, estimator = entry.tables["about"], estimators.get(entry.name)
        evolves = "evolve" in read_tables(entry.path, {}, entry.command)[0]
        is_variant = entry.path.with_name(registry.METHOD_FILE).exists()
        yield {
            "name": entry.name,
            "kind": "method" if entry.is_method else "variant" if is_variant else "environment",
            **{
                key: about.get(key) for key in ("topic", "summary", "source", "reference", "needs", "not_run")
            },
            "page": "docs/methods.md",
            "command": "evolve" if evolves else entry.command,
            "estimator": estimator is not None,
            "settings": estimator.settings if estimator else {},
            "signals": estimator.signals if estimator else (),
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
