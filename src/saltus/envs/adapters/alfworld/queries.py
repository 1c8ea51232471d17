"""Evaluates PDDL conditions, by joining tables of facts."""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from operator import itemgetter
from typing import NamedTuple, TypeAlias

from saltus.envs.adapters.alfworld.pddl import Clause, Literal, Row, unsupported

MAX_ROWS = 200_000


def selector(positions: Sequence[int]) -> Callable[[Row], Row]:
    """A function that gives the items of a row at `positions`, always as a tuple."""
    if len(positions) > 1:
        return itemgetter(*positions)
    return itemgetter(slice(positions[0], positions[0] + 1) if positions else slice(0))


class Table:
    """The facts of one predicate. A table never changes, so games share it and its indexes."""

    __slots__ = ("_indexes", "rows")

    def __init__(self, rows: Iterable[Row] = ()) -> None:
        self.rows = frozenset(rows)
        self._indexes: dict[tuple[int, ...], dict[Row, list[Row]]] = {}

    def index(self, positions: tuple[int, ...]) -> Mapping[Row, list[Row]]:
        """The rows in sorted order, grouped by their items at `positions`."""
        if (index := self._indexes.get(positions)) is None:
            index, key = {}, selector(positions)
            for row in sorted(self.rows):
                index.setdefault(key(row), []).append(row)
            self._indexes[positions] = index
        return index


State: TypeAlias = Mapping[str, Table]
"""A table for each predicate, and one for the objects of each type, under `type_predicate`."""

EMPTY = Table()


def type_predicate(kind: str) -> str:
    return f"type {kind}"


class _Step(NamedTuple):
    """Keeps the rows for which a literal holds, or joins them with its table if it has new variables."""

    literal: Literal
    joins: bool
    positions: tuple[int, ...]
    key: Callable[[Row], Row]


class Query:
    """Finds the values of a clause's variables for which it holds.

    `given` names the variables whose values the caller supplies. The order of the joins is chosen once: tests
    come first, then literals with a known argument, then those in `changing`, whose tables tend to be small.
    """

    def __init__(self, clause: Clause, given: Sequence[str] = (), changing: Collection[str] = ()) -> None:
        # A variable of a type that was never declared has no values. ALFWorld's domain relies on this:
        # a stray comma in `location,` is why only an object in hand can be examined.
        types = [Literal(type_predicate(kind), (name,)) for name, kind in clause.variables.items()]
        remaining = [*clause.literals, *types]
        terms = [term for literal in remaining for term in literal.terms]
        self._constants = tuple(dict.fromkeys(term for term in terms if not term.startswith("?")))
        self.columns = [*given, *self._constants]
        """The term that each item of a result is the value of."""
        self._steps: list[_Step] = []

        def rank(literal: Literal) -> tuple[bool, ...]:
            known = [term in self.columns for term in literal.terms]
            return not all(known), not literal.positive, not any(known), literal.predicate not in changing

        while remaining:
            literal = min(remaining, key=rank)
            remaining.remove(literal)
            positions = tuple(i for i, term in enumerate(literal.terms) if term in self.columns)
            new = [term for term in literal.terms if term not in self.columns]
            if len(set(new)) < len(new):
                raise unsupported(f"a PDDL variable that appears twice in one {literal.predicate} fact")
            key = self.select(literal.terms[i] for i in positions)
            self._steps.append(_Step(literal, bool(new), positions, key))
            self.columns += literal.terms if new else ()

    def select(self, terms: Iterable[str]) -> Callable[[Row], Row]:
        """A function from a result to the values of `terms`."""
        return selector([self.columns.index(term) for term in terms])

    def run(self, state: State, given: Row = ()) -> list[Row]:
        rows = [given + self._constants]
        for (predicate, _, positive), joins, positions, key in self._steps:
            table = state.get(predicate, EMPTY)
            if joins:
                if len(rows) > 1 and len(rows) * len(table.rows) > MAX_ROWS:
                    raise unsupported(f"a PDDL condition that joins so many {predicate} facts")
                index = table.index(positions)
                rows = [row + match for row in rows for match in index.get(key(row), ())]
            else:
                facts = table.rows
                rows = [row for row in rows if (key(row) in facts) is positive]
            if not rows:
                break
        return rows
