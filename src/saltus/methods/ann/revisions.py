"""How a model changes a team: it writes or rewrites a few nodes, and names the output."""

import functools
import itertools
import operator
from collections.abc import Sequence
from typing import Any

from pydantic import BaseModel

from saltus.methods.ann.network import Network, Node, Team
from saltus.rollout.forms import Text, form, one_of, some

NEW_NODES = 2
HOW_TO_REVISE = (
    "Give the nodes to add or replace, each with a role, a prompt and the inputs that it reads. Then name "
    "the node whose reply is the output, or several that vote. A node that leads to no output is removed."
)


def revision_form(network: Network, depth: int, team: Team) -> type[BaseModel]:
    """Build the schema of a revision. Every name is an enum, so a small model cannot invent a wrong one."""
    outside, ids = network.inputs_at(depth), [node.id for node in team.nodes]
    ids += _unused_names("agent", [*ids, *(layer.name for layer in network.layers)], NEW_NODES)
    nodes = []
    for name in ids:
        others = [*outside, *(other for other in ids if other != name)]
        inputs = some(one_of(others), len(others))
        nodes.append(form(f"Node_{name}", id=one_of([name]), role=Text, prompt=Text, inputs=inputs))
    node = functools.reduce(operator.or_, nodes)
    return form("Revision", nodes=some(node, 3), output=some(one_of(ids), len(ids)), description=Text)


def revised(network: Network, depth: int, team: Team, revision: Any) -> Team:
    """Apply a revision to a team. Raise `ValueError` if the result is malformed."""
    nodes = {node.id: node for node in team.nodes}
    for new in revision.nodes:
        nodes[new.id] = Node(id=new.id, role=new.role, prompt=new.prompt, inputs=_unique(new.inputs))
    if missing := [name for name in revision.output if name not in nodes]:
        raise ValueError(f"the output names {missing[0]}, which is no node")
    [name] = _unused_names("team", [other.name for other in network.layers[depth].teams], 1)
    unpruned = Team(
        name=name, description=revision.description, output=_unique(revision.output), nodes=(*nodes.values(),)
    )
    used = [node for wave in unpruned.waves() for node in wave]
    pruned = unpruned.model_copy(update={"nodes": tuple(node for node in unpruned.nodes if node in used)})
    pruned.check(network.inputs_at(depth))
    return pruned


def _unused_names(stem: str, taken: Sequence[str], count: int) -> list[str]:
    names = (f"{stem}{number}" for number in itertools.count(2))
    return list(itertools.islice((name for name in names if name not in taken), count))


def _unique(names: Sequence[str]) -> tuple[str, ...]:
    return tuple(dict.fromkeys(names))
