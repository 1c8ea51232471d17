"""Describing the registered estimators."""

import inspect
from dataclasses import dataclass
from typing import Any

from saltus import parts, registry
from saltus.credit.calling import inputs_of
from saltus.credit.contract import provenance_of


@dataclass(frozen=True, slots=True)
class Listing:
    name: str
    source: str
    """How closely it follows its authors: `vectors`, `code`, `paper`, `description`, or `original`."""
    summary: str
    reference: str
    settings: dict[str, Any]
    """The defaults; None where there is none."""
    signals: tuple[str, ...]
    """Those that it needs on each step."""


def methods() -> list[Listing]:
    """Describe each built-in method."""
    found = []
    for name in registry.provided("credit"):
        function = registry.load("credit", name)
        provenance = provenance_of(function)
        summary = (inspect.getdoc(function) or "").partition("\n")[0]
        declared = parts.parameters(function, inputs_of(function))
        defaults = {key: None if p.default is p.empty else p.default for key, p in declared.items()}
        signals = tuple(provenance.signals)
        found.append(Listing(name, provenance.source, summary, provenance.reference, defaults, signals))
    return found
