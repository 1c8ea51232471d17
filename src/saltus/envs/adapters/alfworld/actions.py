"""Which of a domain's actions are possible in a state, and what they change."""

from collections.abc import Callable, Collection, Iterator
from typing import NamedTuple

from saltus.envs.adapters.alfworld.pddl import Action, Clause, Literal, Row, unsupported
from saltus.envs.adapters.alfworld.queries import Query, State

Fact = tuple[str, Row]


class Change(NamedTuple):
    added: frozenset[Fact]
    deleted: frozenset[Fact]


class Operator:
    """An action, prepared for evaluation. `changing` has the predicates that some action changes."""

    def __init__(self, action: Action, changing: Collection[str]) -> None:
        self.action = action
        self._cases = [_Case(action, clause, changing) for clause in action.precondition]
        self._effects = [
            (
                literal,
                [Query(clause, list(action.parameters)) for clause in condition or ()],
                condition is None,
            )
            for literal, condition in action.effects
        ]

    def arguments(self, state: State) -> Iterator[Row]:
        """The values of the parameters for which the action is possible. They may repeat."""
        for case in self._cases:
            yield from case.arguments(state)

    def change(self, state: State, arguments: Row) -> Change:
        values = dict(zip(self.action.parameters, arguments, strict=True))
        added: set[Fact] = set()
        deleted: set[Fact] = set()
        for (predicate, terms, positive), queries, always in self._effects:
            if always or any(query.run(state, arguments) for query in queries):
                row = tuple(values.get(term, term) for term in terms)
                (added if positive else deleted).add((predicate, row))
        return Change(frozenset(added), frozenset(deleted - added))


class _Case:
    """One clause of a precondition.

    The stock engine drops an action whose precondition shows that it changes nothing, such as going to where
    one already is. It keeps one that only happens to change nothing, such as cleaning what is clean.
    """

    def __init__(self, action: Action, clause: Clause, changing: Collection[str]) -> None:
        self._query = Query(Clause({**action.parameters, **clause.variables}, clause.literals), (), changing)
        self._parameters = self._query.select(action.parameters)
        required = [literal for literal in clause.literals if literal.positive]
        certain = [literal for literal, condition in action.effects if condition is None]
        added = [literal for literal in certain if literal.positive]
        deleted = [literal._replace(positive=True) for literal in certain if not literal.positive]
        may_add = {literal.predicate for literal, _ in action.effects if literal.positive}
        self._may_do_nothing = not (
            {literal.predicate for literal in added} - {literal.predicate for literal in required}
            or any(literal in required and literal.predicate not in may_add for literal in deleted)
        )
        if not self._may_do_nothing:
            return
        if (
            len(certain) < len(action.effects)
            or not set(deleted) <= set(required)
            or not {term for literal in added for term in literal.terms} <= set(self._query.columns)
        ):
            raise unsupported(f"the PDDL action {action.name}, whose effects may all be impossible")
        required = [literal for literal in required if literal.predicate in may_add]
        self._required, self._added, self._deleted = map(self._grounder, (required, added, deleted))

    def _grounder(self, literals: list[Literal]) -> Callable[[Row], set[Fact]]:
        selectors = [(literal.predicate, self._query.select(literal.terms)) for literal in literals]
        return lambda row: {(predicate, select(row)) for predicate, select in selectors}

    def arguments(self, state: State) -> Iterator[Row]:
        rows = self._query.run(state)
        return map(self._parameters, filter(self._does_something, rows) if self._may_do_nothing else rows)

    def _does_something(self, row: Row) -> bool:
        added = self._added(row)
        return not (added <= self._required(row) and self._deleted(row) <= added)
