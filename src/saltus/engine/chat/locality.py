"""Static analysis of a chat template, to tell how far one message's text depends on the others.

Trial conversations cannot show that: a template may change at the hundredth message, or remember a rare word.
So the source is searched for each way in which Jinja can carry something between messages, and only those
known to be harmless are accepted.
"""

import re
from collections.abc import Iterator, Mapping
from itertools import takewhile
from typing import Any, Literal, TypeGuard

from jinja2 import Environment, TemplateSyntaxError, nodes
from jinja2.nodes import Node

Reach = Literal["neighbours", "last_query", "any"]
"""What a message's text depends on, besides the conversation's opening: the messages next to it; those,
and whether a user's query comes later; or possibly any message."""

# The variables in which the templates of Qwen, GLM and Nemotron search for the last query.
_LAST_QUERY = {"last_query_index", "multi_step_tool", "last_user_index", "last_user_idx"}
_LOOP_NEIGHBOURS = {"first", "last", "previtem", "nextitem"}
_LOOP_POSITIONS = {"index", "index0", "revindex", "revindex0", "length"}
_SLICES = (nodes.Slice(nodes.Const(1), None, None), nodes.Slice(None, None, nodes.Neg(nodes.Const(1))))
_ENDS = (nodes.Const(0), nodes.Const(1), nodes.Neg(nodes.Const(1)))


def reach_of(source: str, options: Mapping[str, Any]) -> Reach:
    """Find the reach of a template that is given these options. When in doubt, it is "any"."""
    source = re.sub(r"{%[-+]?\s*(end)?generation\s*[-+]?%}", "", source)
    try:
        tree = Environment(extensions=["jinja2.ext.loopcontrols"]).parse(source)
    except TemplateSyntaxError:
        return "any"
    for branch in tree.find_all(nodes.If):
        # Qwen's templates always count images, but show the count only on request.
        if _variable(branch.test) == "add_vision_id" and not options.get("add_vision_id"):
            branch.body = []
    return _Analysis(tree).reach()


def _variable(node: Node) -> str | None:
    """Return the name of a variable, or of a namespace's attribute, as in `ns.count`."""
    match node:
        case nodes.Name(name=name):
            return name
        case nodes.NSRef(name=name, attr=attr) | nodes.Getattr(node=nodes.Name(name=name), attr=attr):
            return f"{name}.{attr}"
    return None


class _Analysis:
    """Follows the list of messages, and positions in it, to everywhere that they are used."""

    def __init__(self, tree: Node) -> None:
        self.nodes = list(tree.find_all(Node))
        self.parents = {id(child): node for node in [tree, *self.nodes] for child in node.iter_child_nodes()}
        self.lists: set[str | None] = {"messages"}
        self.positions: set[str | None] = set()
        assignments = list(self._assignments())
        for _ in assignments:  # Enough rounds for the longest chain of variables.
            self.lists |= {name for name, value in assignments if self._is_list(value)}
            self.positions |= {name for name, value in assignments if self._is_position(value)}

    def reach(self) -> Reach:
        loops = [node for node in self.nodes if self._is_message_loop(node)]
        writing = [loop for loop in loops if loop.find(nodes.Output)]
        if len(writing) != 1 or not all(map(self._is_harmless, self.nodes)):
            return "any"
        carried = [node for node in self.nodes if isinstance(node, nodes.NSRef) and self._is_carried(node)]
        if any(node.attr not in _LAST_QUERY or writing[0] in self._ancestors(node) for node in carried):
            return "any"
        return "last_query" if carried else "neighbours"

    def _assignments(self) -> Iterator[tuple[str, Node]]:
        for node in self.nodes:
            if isinstance(node, nodes.Assign) and (name := _variable(node.target)):
                yield name, node.node
                if _is_call(node.node, "namespace"):
                    yield from ((f"{name}.{entry.key}", entry.value) for entry in node.node.kwargs)

    def _ancestors(self, node: Node) -> Iterator[Node]:
        while parent := self.parents.get(id(node)):
            yield parent
            node = parent

    def _is_list(self, node: Node) -> bool:
        if isinstance(node, nodes.Getitem) and node.arg in _SLICES:
            return self._is_list(node.node)
        return _variable(node) in self.lists

    def _is_message_loop(self, node: Node) -> bool:
        return isinstance(node, nodes.For) and self._is_list(node.iter)

    def _in_message_loop(self, node: Node) -> bool:
        """Whether `loop` or `break`, at this node, belongs to a loop over the messages."""
        for parent in self._ancestors(node):
            if isinstance(parent, nodes.For) and any(node is statement for statement in parent.body):
                return self._is_list(parent.iter)
            node = parent
        return False

    def _is_position(self, node: Node) -> bool:
        match node:
            case nodes.Getattr(node=nodes.Name(name="loop")):
                return node.attr in _LOOP_POSITIONS and self._in_message_loop(node)
            case nodes.Filter(name="length" | "count", node=Node() as counted):
                return self._is_list(counted)
            case nodes.Add() | nodes.Sub():
                return self._is_position(node.left) and (node.right in _ENDS or self._is_position(node.right))
        return _variable(node) in self.positions

    def _is_harmless(self, node: Node) -> bool:
        parent = self.parents[id(node)]
        if isinstance(node, nodes.Break):
            return not self._in_message_loop(node)
        if _variable(node) == "loop" and self._in_message_loop(node):
            return isinstance(parent, nodes.Getattr) and parent.attr in _LOOP_NEIGHBOURS | _LOOP_POSITIONS
        if self._is_list(node):
            return self._is_stored(node) or self._is_list(parent) or self._reads_locally(parent)
        if self._is_position(node):
            return self._is_stored(node) or self._is_position(parent) or self._hides_position(parent)
        return True

    def _is_stored(self, node: Node) -> bool:
        """Whether the node is a side of an assignment that `_assignments` follows."""
        parent = self.parents[id(node)]
        if isinstance(parent, nodes.Keyword) and _is_call(self.parents[id(parent)], "namespace"):
            parent = self.parents[id(self.parents[id(parent)])]
        return isinstance(parent, nodes.Assign) and _variable(parent.target) is not None

    def _reads_locally(self, use: Node) -> bool:
        """Whether this use of the list reads only its ends, or each message in turn with its neighbours."""
        match use:
            case nodes.For():
                nested = any(isinstance(node, nodes.For | nodes.Macro) for node in self._ancestors(use))
                return not (nested or use.test or use.recursive)
            case nodes.Getitem(arg=nodes.Add(left=index, right=step) | nodes.Sub(left=index, right=step)):
                return _variable(index) == "loop.index0" and self._is_position(index) and step in _ENDS
            case nodes.Getitem(arg=nodes.Neg()):  # Read any earlier, it could change every message.
                return use.arg in _ENDS and self._follows_loops(use)
            case nodes.Getitem():
                return use.arg in _ENDS
            case nodes.And() | nodes.Or():  # Either may have the list as its value.
                return self._reads_locally(self.parents[id(use)])
            case nodes.Test():
                return not use.args
        return isinstance(use, nodes.If | nodes.Not) or self._is_position(use)

    def _follows_loops(self, use: Node) -> bool:
        """Whether this runs only after every loop over the messages."""
        if any(isinstance(node, nodes.For | nodes.Macro) for node in self._ancestors(use)):
            return False
        earlier = takewhile(lambda node: node is not use, self.nodes)
        return sum(map(self._is_message_loop, earlier)) == sum(map(self._is_message_loop, self.nodes))

    def _hides_position(self, use: Node) -> bool:
        """Whether this use of a position gives the same text when earlier turns are left out."""
        match use:
            case nodes.Compare(expr=left, ops=[operand]):
                return all(side in _ENDS or self._is_position(side) for side in (left, operand.expr))
            case nodes.Operand():
                return self._hides_position(self.parents[id(use)])
            case nodes.Getitem():
                return self._is_list(use.node)
            case nodes.Mod(right=nodes.Const(value=2)):  # Only in a check that roles alternate.
                check = next((node for node in self._ancestors(use) if isinstance(node, nodes.Stmt)), None)
                return isinstance(check, nodes.If) and _only_raises(check)
        return False

    def _is_carried(self, target: nodes.NSRef) -> bool:
        """Whether what is assigned here may be read for another message."""
        scopes = (
            n for n in self._ancestors(target) if self._is_message_loop(n) or isinstance(n, nodes.Macro)
        )
        scope = next(scopes, None)
        if not scope:
            return False
        for assignment in scope.find_all(nodes.Assign):
            if _variable(assignment.target) == target.name and _is_call(assignment.node, "namespace"):
                return False
        name = _variable(target)
        for node in self.nodes:
            if isinstance(node, nodes.Name) and (node.name, node.ctx) == (target.name, "load"):
                read = self.parents[id(node)]
                feeds_itself = any(
                    isinstance(parent, nodes.Assign) and _variable(parent.target) == name
                    for parent in self._ancestors(node)
                )
                if _variable(read) in (name, None) and not feeds_itself:
                    return True
        return False


def _is_call(node: Node, function: str) -> TypeGuard[nodes.Call]:
    return isinstance(node, nodes.Call) and _variable(node.node) == function


def _only_raises(branch: nodes.If) -> bool:
    raises = any(
        _is_call(node, "raise_exception") for line in branch.body[:1] for node in line.iter_child_nodes()
    )
    return raises and not (branch.elif_ or branch.else_)
