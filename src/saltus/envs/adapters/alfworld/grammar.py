"""The grammar with which a TextWorld game words its commands and its feedback.

A grammar has a command template and a feedback text for each action, and named rules. In a text, `#rule#`
stands for the first alternative of that rule whose condition holds, `{o.name}` for a value, and
`[{o.name | condition}]` for a list with an item for each way in which the condition holds.
"""

import json
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple, TypeAlias

from saltus.envs.adapters.alfworld.pddl import unsupported
from saltus.envs.adapters.alfworld.queries import EMPTY, State

MAX_DEPTH = 40
MAX_PATTERNS = 40
MAX_WORK = 20_000
"""How many symbols and facts one text may use."""

Typed: TypeAlias = tuple[str, str]
"""A name and its type. TextWorld tells variables apart by both, and objects too."""
Bindings: TypeAlias = Mapping[Typed, Typed]
"""The object that each variable stands for."""


class Pattern(NamedTuple):
    """A fact to look for. The predicate `not_p` holds where a command has deleted `p`."""

    predicate: str
    variables: tuple[Typed, ...]


class Field(NamedTuple):
    variable: str
    attribute: str


class Value(NamedTuple):
    """The first of several concatenations that is not empty."""

    options: tuple[tuple[str | Field, ...], ...]


class Reference(NamedTuple):
    rule: str


class Repeat(NamedTuple):
    """An item for each match of `condition`. If `listed`, the grammar's separators go between the items."""

    item: Value | Reference
    condition: tuple[Pattern, ...]
    listed: bool


Text: TypeAlias = tuple[str | Value | Reference | Repeat, ...]


class Alternative(NamedTuple):
    condition: tuple[Pattern, ...]
    text: Text


class Wording(NamedTuple):
    command: Text
    feedback: Text


@dataclass(frozen=True)
class Grammar:
    actions: Mapping[str, Wording]
    rules: Mapping[str, tuple[Alternative, ...]]

    def patterns(self) -> set[Pattern]:
        """Every fact that some text looks for."""
        alternatives = [alternative for rule in self.rules.values() for alternative in rule]
        alternatives += [Alternative((), text) for wording in self.actions.values() for text in wording]
        repeats = [symbol for _, text in alternatives for symbol in text if isinstance(symbol, Repeat)]
        conditions = [part.condition for part in alternatives] + [part.condition for part in repeats]
        return {pattern for condition in conditions for pattern in condition}


_GAP = r"(?:\s|#[^\n]*+)*+"
_STATEMENT = re.compile(
    rf"action\b{_GAP}(?P<action>[\w/-]+){_GAP}\{{|(?P<end>\}})"
    rf'|(?P<key>\w+){_GAP}::{_GAP}(?:"""(?P<block>.*?)"""|"(?P<line>[^"]*)"){_GAP};',
    re.DOTALL,
)
_SKIP = re.compile(_GAP)
_REFERENCE = r"#(?P<rule>[\w()/!<>\-\s,.]+)#"
_SYMBOL = re.compile(
    rf'(?P<words>[^;|"<>\[\]#{{}}\t]+)|{_REFERENCE}|(?P<open>\[)?\{{(?P<body>[^{{}}\n\t]+)\}}(?(open)\])'
)
_TERM = re.compile(
    r" *(?:'(?P<string>[^'\\<>\[\]]*)'|(?P<variable>(?!None\b)[A-Za-z_]\w*)"
    r"(?:\.(?P<attribute>name|id|type|definite|indefinite))?\b) *+(?P<operator>\+|or\b|\Z)"
)
_PATTERN = re.compile(r"\s*(!?)([\w/]+)\s*\(([^()]*)\)\s*")
_VARIABLE = re.compile(r"\s*([\w']+)\s*:\s*([\w/-]+)\s*")


def parse_grammar(source: str) -> Grammar:
    actions: dict[str, Wording] = {}
    rules: dict[str, tuple[Alternative, ...]] = {}
    action: str | None = None
    fields: dict[str, str] = {}
    for statement in _statements(source):
        key, block, line = statement["key"], statement["block"], statement["line"]
        if action is None and statement["action"]:
            action, fields = statement["action"].lower(), {}
        elif action is None and key == "grammar" and block is not None:
            rules |= _rules(block)
        elif action and key in ("template", "feedback") and key not in fields and line is not None:
            fields[key] = line
        elif action and key == "grammar" and key not in fields and block is not None:
            fields[key] = block
            rules |= _rules("\n".join(row for row in block.split("\n") if not row.lstrip().startswith("#")))
        elif action and statement["end"]:
            if not {"template", "feedback"} <= fields.keys():
                raise unsupported(f"the grammar's action {action}, which lacks a template or a feedback")
            actions[action], action = Wording(_text(fields["template"]), _text(fields["feedback"])), None
        else:
            raise unsupported(f"the grammar's statement {statement[0][:60]!r}")
    if action:
        raise unsupported(f"the grammar's action {action}, which is never closed")
    return Grammar(actions, rules)


def _statements(source: str) -> Iterator[re.Match[str]]:
    position = 0
    while (gap := _SKIP.match(source, position)) and gap.end() < len(source):
        if not (statement := _STATEMENT.match(source, gap.end())):
            raise unsupported(f"the grammar's statement {source[gap.end() : gap.end() + 60]!r}")
        yield statement
        position = statement.end()


def _rules(block: str) -> dict[str, tuple[Alternative, ...]]:
    try:
        table = json.loads(block)
    except (ValueError, RecursionError):
        table = None
    if not isinstance(table, dict):
        raise unsupported(f"grammar rules that are not a JSON object: {block.strip()[:60]!r}")
    rules = {}
    for name, entries in table.items():
        if not isinstance(entries, list) or not all(map(_is_alternative, entries)):
            raise unsupported(f"the grammar's rule {name!r}, which is not a list of texts and conditions")
        rules[name] = tuple(
            Alternative(_condition(entry.get("condition", "")), _text(entry["rhs"])) for entry in entries
        )
    return rules


def _is_alternative(entry: object) -> bool:
    return (
        isinstance(entry, dict)
        and isinstance(entry.get("rhs"), str)
        and isinstance(entry.get("condition", ""), str)
    )


@lru_cache(maxsize=1024)  # Games differ in one text, the task.
def _text(source: str) -> Text:
    source = source.lstrip()  # As TextWorld does.
    if source.startswith("//"):
        raise unsupported(f"the comment in the grammar's text {source!r}")
    symbols: list[str | Value | Reference | Repeat] = []
    position = 0
    while match := _SYMBOL.match(source, position):
        position = match.end()
        if match["words"] or match["rule"]:
            symbols.append(match["words"] or Reference(match["rule"]))
            continue
        expression, bar, condition = match["body"].partition("|")
        reference = re.fullmatch(_REFERENCE + (" *" if bar else ""), expression)
        item = Reference(reference["rule"]) if reference else _value(expression)
        if bar and not condition:
            raise unsupported(f"the empty condition in the grammar's text {source!r}")
        listed = bool(match["open"])
        symbols.append(Repeat(item, _condition(condition), listed) if bar or listed else item)
    if source[position:] not in ("", "}"):  # One of ALFWorld's texts ends in a stray brace.
        raise unsupported(f"{source[position]!r} in the grammar's text {source!r}")
    return tuple(symbols)


def _value(source: str) -> Value:
    options: list[list[str | Field]] = [[]]
    position = 0
    while term := _TERM.match(source, position):
        variable = term["variable"]
        options[-1].append(Field(variable, term["attribute"] or "name") if variable else term["string"])
        if not term["operator"]:
            return Value(tuple(map(tuple, options)))
        if term["operator"] == "or":
            options.append([])
        position = term.end()
    raise unsupported(f"the grammar's expression {source!r}")


@lru_cache(maxsize=1024)
def _condition(source: str) -> tuple[Pattern, ...]:
    patterns: list[Pattern] = []
    for part in source.split("&") if source else ():
        if not (match := _PATTERN.fullmatch(part)) or len(patterns) == MAX_PATTERNS:
            raise unsupported(f"the grammar's condition {source!r}")
        negation, predicate, arguments = match.groups()
        if negation:
            predicate = predicate[4:] if predicate.startswith("not_") else f"not_{predicate}"
        variables = []
        for argument in arguments.split(",") if arguments.strip() else ():
            if not (variable := _VARIABLE.fullmatch(argument)):
                raise unsupported(f"the variable {argument!r} in the grammar's condition {source!r}")
            variables.append((variable[1], variable[2]))
        patterns.append(Pattern(predicate, tuple(variables)))
    return tuple(patterns)


class Entity(NamedTuple):
    """An object, with the attributes that a text can show."""

    id: str
    type: str
    name: str
    supertypes: frozenset[str]
    definite: str = "the"
    indefinite: str = "a"


class Writer:
    """Writes one text about a state, and notes in `predicates` which tables it has read."""

    def __init__(self, grammar: Grammar, entities: Mapping[str, Entity], state: State) -> None:
        self._rules, self._entities, self._state = grammar.rules, entities, state
        self._work = 0
        self.predicates: set[str] = set()

    def write(self, text: Text, bindings: Bindings, depth: int = 0) -> str:
        self._spend(len(text) + 1)
        if depth > MAX_DEPTH:
            raise unsupported(f"grammar rules more than {MAX_DEPTH} levels deep")
        parts = []
        for symbol in text:
            if isinstance(symbol, str):
                parts.append(symbol)
            elif isinstance(symbol, Value):
                parts.append(self._value(symbol, bindings))
            elif isinstance(symbol, Reference):
                parts.append(self._rule(symbol.rule, bindings, depth))
            else:
                parts.append(self._repeat(symbol, bindings, depth))
        return "".join(parts)

    def _spend(self, work: int) -> None:
        self._work += work
        if self._work > MAX_WORK:
            raise unsupported(f"a text that uses more than {MAX_WORK} symbols and facts")

    def _value(self, value: Value, bindings: Bindings) -> str:
        for option in value.options:
            parts = [term if isinstance(term, str) else self._field(term, bindings) for term in option]
            if text := "".join(parts):
                return text
        return ""

    def _field(self, field: Field, bindings: Bindings) -> str:
        names = [name for (variable, _), (name, _) in bindings.items() if variable == field.variable]
        if not names or names[-1] not in self._entities:
            raise unsupported(f"the grammar's variable {field.variable}, which stands for no object")
        return getattr(self._entities[names[-1]], field.attribute)

    def _rule(self, name: str, bindings: Bindings, depth: int) -> str:
        for condition, text in self._rules.get(name, ()):
            if self._matches(condition, bindings):  # The text does not see the condition's variables.
                return self.write(text, bindings, depth + 1)
        raise unsupported(f"the grammar's #{name}#, for which no rule applies")

    def _repeat(self, repeat: Repeat, bindings: Bindings, depth: int) -> str:
        matches = self._matches(repeat.condition, bindings)
        if len({tuple(kind for _, kind in match.values()) for match in matches}) > 1:
            raise unsupported("a list of objects of several types in the grammar")  # Their order is unclear.
        items = [self.write((repeat.item,), match, depth + 1) for match in matches]
        if not repeat.listed or len(items) == 1:
            return "".join(items)
        if not items:
            return self._rule("list_empty", bindings, depth)
        separator = self._rule("list_separator", bindings, depth) if len(items) > 2 else ""
        return separator.join(items[:-1]) + self._rule("list_last_separator", bindings, depth) + items[-1]

    def _matches(self, condition: tuple[Pattern, ...], bindings: Bindings) -> list[Bindings]:
        """Each way to extend the bindings so that the condition holds, in the order of the facts."""
        self._spend(1)
        matches = [bindings]
        for pattern in condition:
            self.predicates.add(pattern.predicate)
            if not (matches := [longer for match in matches for longer in self._extend(pattern, match)]):
                break
        return matches

    def _extend(self, pattern: Pattern, bindings: Bindings) -> Iterator[Bindings]:
        """The matches of one pattern. A new variable takes only an object that no other variable has."""
        positions = tuple(i for i, variable in enumerate(pattern.variables) if variable in bindings)
        key = tuple(bindings[pattern.variables[i]][0] for i in positions)
        rows = self._state.get(pattern.predicate, EMPTY).index(positions).get(key, ())
        self._spend(len(rows))
        for row in rows:
            match = dict(bindings)
            for variable, name in zip(pattern.variables, row, strict=True):
                if not (entity := self._entities.get(name)):
                    raise unsupported(f"a text about {name}, which is in no initial fact")
                value = (name, entity.type)
                if variable in match:
                    if match[variable] != value:
                        break
                elif variable[1] in entity.supertypes and value not in match.values():
                    match[variable] = value
                else:
                    break
            else:
                yield match
