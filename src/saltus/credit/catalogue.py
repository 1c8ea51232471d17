"""The built-in methods."""

import inspect
from dataclasses import dataclass
from typing import Any

from saltus import parts
from saltus.credit.bellman import bellman
from saltus.credit.by_graph import g2po, gagpo, graphgpo
from saltus.credit.by_refinement import gtpo, tcpo
from saltus.credit.by_returns import dapo, g_ra, kevin, mapo, mt_grpo, planpo, sage, stepo
from saltus.credit.by_roles import BY_ROLES
from saltus.credit.by_signals import a2tgpo, cpo, iapo, igpo, infopo
from saltus.credit.by_states import gigpo, hgpo
from saltus.credit.by_trees import BY_TREES
from saltus.credit.by_values import critic_lead, gae
from saltus.credit.calling import inputs_of
from saltus.credit.contract import provenance_of
from saltus.credit.didpo import didpo
from saltus.credit.episode_level import EPISODE_LEVEL
from saltus.credit.salt import salt
from saltus.credit.weights import drift, uniform

_BY_STATES: tuple[parts.Part, ...] = (salt, gigpo, hgpo, graphgpo, g2po, gagpo, bellman, didpo)
_BY_RETURNS: tuple[parts.Part, ...] = (kevin, stepo, mapo, planpo, mt_grpo, g_ra, gtpo, tcpo, sage, dapo)
_BY_SIGNALS: tuple[parts.Part, ...] = (igpo, a2tgpo, infopo, iapo, cpo, gae, critic_lead)
_WEIGHTS: tuple[parts.Part, ...] = (uniform, drift)
BUILT_IN: dict[str, parts.Part] = EPISODE_LEVEL | {
    function.__name__: function
    for function in (*_BY_STATES, *_BY_RETURNS, *_BY_SIGNALS, *BY_TREES, *BY_ROLES, *_WEIGHTS)
}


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
    for name, function in BUILT_IN.items():
        provenance = provenance_of(function)
        summary = (inspect.getdoc(function) or "").partition("\n")[0]
        declared = parts.parameters(function, inputs_of(function))
        defaults = {key: None if p.default is p.empty else p.default for key, p in declared.items()}
        signals = tuple(provenance.signals)
        found.append(Listing(name, provenance.source, summary, provenance.reference, defaults, signals))
    return found
