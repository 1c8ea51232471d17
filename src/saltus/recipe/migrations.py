"""Bringing the recipe of a stored run up to date, so that it describes the same run as it did."""

import os
from typing import Any

from saltus import registry

SPLIT_BY_ROW = ("code", "documents", "math", "outside", "search", "support")


def migrate(tables: dict[str, Any]) -> None:
    """Only a run's own recipe changes. It lists every setting that the run had."""
    if {"format", "engine"} <= tables.keys():
        _keep_split(tables.get("env"))
        if isinstance(agent := tables.get("agent"), dict) and isinstance(agent.get("file"), str):
            agent["file"] = _relocated(agent["file"])


def _keep_split(env: object) -> None:
    """A run that was stored without `split_by` had its task file split by row."""
    if isinstance(env, dict):
        if env.get("name") in SPLIT_BY_ROW:
            env.setdefault("split_by", "row")
        for member in env["of"].values() if isinstance(env.get("of"), dict) else ():
            _keep_split(member)


def _relocated(file: str) -> str:
    """A data file that Saltus once kept under `recipes/` is in its method's folder."""
    _, was_bundled, rest = file.rpartition("/saltus/recipes/")
    if not was_bundled or ".." in rest or os.path.lexists(file):
        return file
    places = (entry.path.parent / rest for entry in registry.entries().values())
    return next((str(path.resolve()) for path in places if os.path.lexists(path)), file)
