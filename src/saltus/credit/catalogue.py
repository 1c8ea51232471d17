"""Listing the registered estimators."""

import inspect
from dataclasses import dataclass
from typing import Any

from saltus import parts, registry
from saltus.credit.calling import inputs_of
from saltus.credit.contract import provenance_of


@dataclass(frozen=True, slots=True)
class Listing:
    """The description of one estimator."""

    name: str
    source: str
    """How closely it follows its authors: `vectors`, `code`, `paper`, `description`, or `original`."""
    summary: str
    reference: str
    settings: dict[str, Any]
    """The default of each setting, or None where it has no default."""
    signals: tuple[str, ...]
    """The names of the signals that the estimator reads on each step."""


def methods() -> list[Listing]:
    """Describe each registered estimator."""
    listings = []
    for name in registry.provided("credit"):
        function = registry.load("credit", name)
        provenance = provenance_of(function)
        summary = (inspect.getdoc(function) or "").partition("\n")[0]
        declared = parts.parameters(function, inputs_of(function))
        defaults = {key: None if p.default is p.empty else p.default for key, p in declared.items()}
        signals = tuple(provenance.signals)
        listings.append(Listing(name, provenance.source, summary, provenance.reference, defaults, signals))
    return listings
