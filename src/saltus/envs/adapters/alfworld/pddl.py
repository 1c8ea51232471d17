"""A parser for the part of PDDL that ALFWorld uses.

It reads typed actions whose conditions are made of `and`, `or`, `exists` and negated facts, and whose effects
are made of `and`, `not` and `when`. Costs are skipped, since only a planner needs them. Anything else is
refused.
"""

import itertools
import re
import sys
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

from saltus.errors import SaltusError

MAX_DEPTH = 40
MAX_CLAUSES = 64
MAX_CLAUSE_SIZE = 64

Expression: TypeAlias = "str | list[Expression]"
Row: TypeAlias = tuple[str, ...]
"""The arguments of a fact or of an action."""


def unsupported(construct: str) -> SaltusError:
    """The error for a game that the simulator might get wrong."""
    construct = " ".join(construct.split())[:200]
    return SaltusError(f'the ALFWorld simulator does not support {construct}; set env.engine = "stock"')


class Literal(NamedTuple):
    """A fact or its negation. A term that starts with `?` is a variable."""

    predicate: str
    terms: Row
    positive: bool = True


class Clause(NamedTuple):
    """Literals that must all hold, for some values of `variables`, which maps each name to its type."""

    variables: Mapping[str, str]
    literals: tuple[Literal, ...]


Condition: TypeAlias = tuple[Clause, ...]
"""Clauses of which one must hold."""


class Effect(NamedTuple):
    literal: Literal
    condition: Condition | None


@dataclass(frozen=True)
class Action:
    name: str
    parameters: Mapping[str, str]
    precondition: Condition
    effects: tuple[Effect, ...]


@dataclass(frozen=True)
class Domain:
    name: str
    supertypes: Mapping[str, frozenset[str]]
    """For each type, itself and all the types above it."""
    constants: Mapping[str, str]
    arities: Mapping[str, int]
    actions: tuple[Action, ...]


@dataclass(frozen=True)
class Problem:
    types: Mapping[str, str]
    """The type of each object."""
    facts: Mapping[str, set[Row]]
    goal: Condition


def parse_domain(text: str) -> Domain:
    name, sections = _definition(text, "domain")
    definitions = [section for section in sections if section[0] == ":action"]
    parts = _by_keyword(
        [section for section in sections if section[0] != ":action"],
        (":requirements", ":types", ":constants", ":predicates", ":functions"),
    )
    arities = {"=": 2}
    for declaration in parts.get(":predicates", []):
        predicate, parameters = _split(declaration)
        if predicate in arities or predicate.startswith("not_"):
            raise unsupported(f"the PDDL predicate {_show(declaration)}")
        arities[predicate] = len(_variables(parameters))
    actions = tuple(_action(definition, arities) for definition in definitions)
    if len({action.name for action in actions}) < len(actions):
        raise unsupported("two PDDL actions of the same name")
    supertypes = _supertypes(_typed_list(parts.get(":types", [])))
    return Domain(name, supertypes, _typed_list(parts.get(":constants", [])), arities, actions)


def parse_problem(text: str, domain: Domain) -> Problem:
    _, sections = _definition(text, "problem")
    parts = _by_keyword(sections, (":domain", ":requirements", ":objects", ":init", ":goal", ":metric"))
    if parts.get(":domain") != [domain.name]:
        raise unsupported(f"a PDDL problem that is not for the domain {domain.name}")
    if len(parts.get(":goal", [])) != 1:
        raise unsupported("a PDDL problem without exactly one goal")
    objects = _typed_list(parts.get(":objects", []))
    types = {**domain.constants, **objects}
    for name, kind in types.items():
        if kind not in domain.supertypes or name[0] == "?" or (name in objects and name in domain.constants):
            raise unsupported(f"the PDDL object {name} - {kind}")
    facts: dict[str, set[Row]] = {predicate: set() for predicate in domain.arities}
    facts["="] = {(name, name) for name in types}
    for fact in parts.get(":init", []):
        match fact:
            case ["=", list(), str(number)] if number.isdigit():
                continue
        predicate, row, _ = _literal(fact, {}, domain.arities)
        if predicate == "=" or not all(name in types for name in row):
            raise unsupported(f"the initial PDDL fact {_show(fact)}")
        facts[predicate].add(row)
    return Problem(types, facts, _condition(parts[":goal"][0], {}, domain.arities, itertools.count()))


def _read(text: str) -> list[Expression]:
    """The nested lists of a text, in lower case."""
    text = re.sub(r";[^\n]*", "", text)
    if not text.isascii():
        raise unsupported("PDDL that is not ASCII")
    current: list[Expression] = []
    enclosing: list[list[Expression]] = []
    for token in text.lower().replace("(", " ( ").replace(")", " ) ").replace("?", " ?").split():
        if token == "(":
            if len(enclosing) == MAX_DEPTH:
                raise unsupported(f"PDDL more than {MAX_DEPTH} levels deep")
            enclosing.append(current)
            current = []
        elif token != ")":
            current.append(sys.intern(token))
        elif enclosing:
            enclosing[-1].append(current)
            current = enclosing.pop()
        else:
            raise unsupported("PDDL with unbalanced parentheses")
    if enclosing:
        raise unsupported("PDDL with unbalanced parentheses")
    return current


def _show(expression: Expression) -> str:
    return expression if isinstance(expression, str) else f"({' '.join(map(_show, expression))})"


def _split(expression: Expression) -> tuple[str, list[Expression]]:
    """The word that starts a list, and the rest of the list."""
    match expression:
        case [str(head), *rest]:
            return head, rest
    raise unsupported(f"the PDDL expression {_show(expression)}")


def _definition(text: str, kind: str) -> tuple[str, list[list[Expression]]]:
    """The name and the sections of a domain or a problem."""
    match _read(text):
        case [["define", [str(word), str(name)], *sections]] if word == kind:
            return name, [[keyword, *body] for keyword, body in map(_split, sections)]
    raise unsupported(f"a PDDL {kind} that is not one (define ({kind} NAME) ...)")


def _by_keyword(sections: list[list[Expression]], known: tuple[str, ...]) -> dict[str, list[Expression]]:
    parts: dict[str, list[Expression]] = {}
    for keyword, body in map(_split, sections):
        if keyword not in known or keyword in parts:
            raise unsupported(f"{'a second' if keyword in parts else 'the'} PDDL section {keyword}")
        parts[keyword] = body
    return parts


def _typed_list(items: list[Expression]) -> dict[str, str]:
    """The type of each name in a list such as `a b - place c`."""
    types: dict[str, str] = {}
    waiting: list[str] = []
    remaining = iter([*items, "-", "object"])
    for item in remaining:
        word = next(remaining, "-") if item == "-" else item
        if not isinstance(word, str) or word == "-":
            raise unsupported(f"{_show(word)} in a PDDL list of names and types")
        if item != "-":
            waiting.append(word)
            continue
        for name in waiting:
            if name in types:
                raise unsupported(f"two PDDL declarations of {name}")
            types[name] = word
        waiting = []
    return types


def _variables(expression: Expression) -> dict[str, str]:
    if isinstance(expression, list):
        variables = _typed_list(expression)
        if all(name.startswith("?") for name in variables):
            return variables
    raise unsupported(f"the PDDL variables {_show(expression)}")


def _supertypes(parents: dict[str, str]) -> dict[str, frozenset[str]]:
    supertypes = {}
    for name in ("object", *parents):
        chain = [name]
        while chain[-1] != "object":
            if chain[-1] not in parents or len(chain) == MAX_DEPTH:
                raise unsupported(f"the PDDL type {name}, which does not descend from object")
            chain.append(parents[chain[-1]])
        supertypes[name] = frozenset(chain)
    if parents.get("object", "object") != "object":
        raise unsupported("a PDDL type above object")
    return supertypes


def _action(definition: list[Expression], arities: Mapping[str, int]) -> Action:
    name, body = _split(definition[1:])
    if len(body) % 2:
        raise unsupported(f"the PDDL action {name}, in which a keyword has no value")
    pairs = [body[i : i + 2] for i in range(0, len(body), 2)]
    parts = _by_keyword(pairs, (":parameters", ":precondition", ":effect"))
    parameters = _variables(parts.get(":parameters", [[]])[0])
    scope, counter = {variable: variable for variable in parameters}, itertools.count()
    precondition = _condition(parts.get(":precondition", [[]])[0], scope, arities, counter)
    effects = tuple(_effects(parts.get(":effect", [[]])[0], scope, arities, None))
    return Action(name, parameters, precondition, effects)


def _literal(expression: Expression, scope: Mapping[str, str], arities: Mapping[str, int]) -> Literal:
    """A fact, with its variables renamed by `scope`."""
    predicate, arguments = _split(expression)
    terms = [
        scope.get(argument, argument)
        for argument in arguments
        if isinstance(argument, str) and (argument[0] != "?" or argument in scope)
    ]
    if not arities.get(predicate) == len(terms) == len(arguments):
        raise unsupported(f"the PDDL expression {_show(expression)}")
    return Literal(predicate, tuple(terms))


def _condition(
    expression: Expression, scope: Mapping[str, str], arities: Mapping[str, int], counter: Iterator[int]
) -> Condition:
    """A condition in disjunctive normal form. `counter` gives each quantified variable a name of its own."""
    match expression:
        case [] | ["and", *_]:
            clauses = [Clause({}, ())]
            for part in expression[1:]:
                clauses = [
                    Clause({**left.variables, **right.variables}, left.literals + right.literals)
                    for left, right in itertools.product(clauses, _condition(part, scope, arities, counter))
                ]
                _check_size(clauses)
        case ["or", *parts]:
            clauses = [clause for part in parts for clause in _condition(part, scope, arities, counter)]
        case ["exists", declared, body]:
            types = _variables(declared)
            renamed = {name: f"{name} {next(counter)}" for name in types}
            variables = {renamed[name]: kind for name, kind in types.items()}
            clauses = [
                Clause({**variables, **clause.variables}, clause.literals)
                for clause in _condition(body, {**scope, **renamed}, arities, counter)
            ]
        case ["not", fact]:
            if _split(fact)[0] not in arities:
                raise unsupported(f"the PDDL expression {_show(expression)}")
            clauses = [Clause({}, (_literal(fact, scope, arities)._replace(positive=False),))]
        case _:
            clauses = [Clause({}, (_literal(expression, scope, arities),))]
    _check_size(clauses)
    return tuple(clauses)


def _check_size(clauses: list[Clause]) -> None:
    if len(clauses) > MAX_CLAUSES:
        raise unsupported(f"a PDDL condition with more than {MAX_CLAUSES} alternatives")
    if any(len(clause.variables) + len(clause.literals) > MAX_CLAUSE_SIZE for clause in clauses):
        raise unsupported(f"a PDDL condition with more than {MAX_CLAUSE_SIZE} facts and variables")


def _effects(
    expression: Expression, scope: Mapping[str, str], arities: Mapping[str, int], condition: Condition | None
) -> Iterator[Effect]:
    match expression:
        case [] | ["and", *_]:
            for part in expression[1:]:
                yield from _effects(part, scope, arities, condition)
        case ["increase", ["total-cost"], _]:
            pass
        case ["when", test, body] if condition is None:
            yield from _effects(body, scope, arities, _condition(test, scope, arities, itertools.count()))
        case ["=", *_] | ["not", ["=", *_]]:
            raise unsupported(f"the PDDL effect {_show(expression)}")
        case ["not", fact]:
            yield Effect(_literal(fact, scope, arities)._replace(positive=False), condition)
        case _:
            yield Effect(_literal(expression, scope, arities), condition)
