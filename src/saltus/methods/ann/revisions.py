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
HOW = (
    "Give the nodes to add or replace, each with a role, a prompt and the inputs that it reads. Then name "
    "the node whose reply is the output, or several that vote. A node that leads to no output is removed."
)


def revision_form(network: Network, at: int, team: Team) -> type[BaseModel]:
    """Every name in it is one of a list, so that a small model cannot invent a wrong one."""
    outside, ids = network.before(at), [node.id for node in team.nodes]
    ids += unused("agent", [*ids, *(layer.name for layer in network.layers)], NEW_NODES)
    nodes = []
    for name in ids:
        others = [*outside, *(other for other in ids if other != name)]
        inputs = some(one_of(others), len(others))
        nodes.append(form(f"Node_{name}", id=one_of([name]), role=Text, prompt=Text, inputs=inputs))
    node = functools.reduce(operator.or_, nodes)
    return form("Revision", nodes=some(node, 3), output=some(one_of(ids), len(ids)), description=Text)


def revised(network: Network, at: int, team: Team, revision: Any) -> Team:
    """Raises `ValueError` if the result is not well formed."""
    nodes = {node.id: node for node in team.nodes}
    for new in revision.nodes:
        nodes[new.id] = Node(id=new.id, role=new.role, prompt=new.prompt, inputs=_once(new.inputs))
    if missing := [name for name in revision.output if name not in nodes]:
        raise ValueError(f"the output names {missing[0]}, which is no node")
    [name] = unused("team", [other.name for other in network.layers[at].teams], 1)
    whole = Team(
        name=name, description=revision.description, output=_once(revision.output), nodes=(*nodes.values(),)
    )
    used = [node for wave in whole.waves() for node in wave]
    pruned = whole.model_copy(update={"nodes": tuple(node for node in whole.nodes if node in used)})
    pruned.check(network.before(at))
    return pruned


def unused(stem: str, taken: Sequence[str], count: int) -> list[str]:
    names = (f"{stem}{number}" for number in itertools.count(2))
    return list(itertools.islice((name for name in names if name not in taken), count))


def _once(names: Sequence[str]) -> tuple[str, ...]:
    return tuple(dict.fromkeys(names))
