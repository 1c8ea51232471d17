"""`saltus methods`"""

import dataclasses
import json
from typing import Annotated

from cyclopts import Parameter

from saltus.cli.options import Flag


def methods(*, as_json: Annotated[Flag, Parameter(name="--json")] = False) -> None:
    """List the methods of credit with their settings, and the other recipes with what they need.

    Parameters
    ----------
    as_json
        Print a JSON list, and not tables.
    """
    from rich.console import Console
    from rich.table import Table

    import saltus.credit
    from saltus.bundled import described

    found, recipes = saltus.credit.methods(), described()
    if as_json:
        listed = [{"kind": "credit", **dataclasses.asdict(method)} for method in found]
        listed += [{"kind": "recipe", "name": name, **about} for name, about in recipes.items()]
        print(json.dumps(listed, indent=2))
        return
    table = Table("credit", "source", "what it gives", "settings", box=None, pad_edge=False, leading=1)
    for method in found:
        settings = "\n".join(f"{key}={str(value).lower()}" for key, value in method.settings.items())
        table.add_row(method.name, method.source, f"{method.summary} ({method.reference})", settings)
    others = Table("recipe", "source", "what it is", box=None, pad_edge=False, leading=1)
    others.columns[0].no_wrap = True
    for name, about in recipes.items():
        labels = {"summary": "", "reference": "From: ", "needs": "Needs: ", "not_run": "NOT RUN: "}
        lines = [label + about[key] for key, label in labels.items() if key in about]
        others.add_row(name, about.get("source", ""), "\n".join(lines))
    Console(markup=False).print(table, "", others)
