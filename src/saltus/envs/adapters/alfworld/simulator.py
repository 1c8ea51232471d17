"""Plays ALFWorld's text games in plain Python, with the same text and commands as the stock engine.

Each game's own PDDL and grammar are interpreted. `benchmarks/alfworld_simulator.py` compares the engines.
"""

from collections import Counter
from collections.abc import Collection, Mapping
from functools import lru_cache
from typing import Any, NamedTuple

from saltus.envs.adapters.alfworld.actions import Change, Operator
from saltus.envs.adapters.alfworld.grammar import Entity, Pattern, Reference, Text, Writer, parse_grammar
from saltus.envs.adapters.alfworld.pddl import Condition, Row, parse_domain, parse_problem, unsupported
from saltus.envs.adapters.alfworld.queries import EMPTY, Query, State, Table, type_predicate
from saltus.errors import SaltusError

PARTS = ("pddl_domain", "grammar", "pddl_problem")
INADMISSIBLE = "Nothing happens."
"""TextWorld's own words, which are in no grammar."""
UNSEEN = "checked"
"""A predicate that only notes that a command such as `look` was once given."""


class View(NamedTuple):
    """What the player is told, the commands that are possible now, and whether the goal holds."""

    text: str
    commands: list[str]
    won: bool


class Simulator:
    """One game in play. Simulators of the same game share its parse."""

    def reset(self, game: Mapping[str, Any]) -> View:
        """Start a game, given the JSON of its `game.tw-pddl`."""
        for part in PARTS:
            if not isinstance(game.get(part), str):
                raise SaltusError(f"an ALFWorld game has no {part}; run alfworld-download --force")
        self._game = _game(*(game[part] for part in PARTS))
        return self._enter(self._game.start, self._game.intro)

    def step(self, command: str) -> View:
        if not (moves := self._moves.get(command.strip())):
            return View(INADMISSIBLE, sorted(self._moves), self._won)
        results = {self._game.play(self._state, move) for move in moves}
        if len(results) > 1:  # The stock engine's choice follows from its planner's data structures.
            raise unsupported(f"the command {command.strip()!r}, which has several different results")
        change, text = results.pop()
        return self._enter(self._game.domain.apply(self._state, change), text)

    def facts(self) -> list[str]:
        """The facts that commands can change, sorted, without those that only keep a record."""
        return sorted(
            " ".join((predicate, *row))
            for predicate in self._game.significant
            for row in self._state[predicate].rows
        )

    def close(self) -> None:
        """Do nothing, since a simulator holds no resources."""

    def _enter(self, state: State, text: str) -> View:
        self._state, self._moves, self._won = state, self._game.moves(state), self._game.won(state)
        return View(text, sorted(self._moves), self._won)


_Move = tuple[Operator, Row]


class _Domain:
    """A parsed domain, and what follows from it for every game."""

    def __init__(self, text: str) -> None:
        self.definition = parse_domain(text)
        actions = self.definition.actions
        effects = [effect for action in actions for effect in action.effects]
        self.changing = {effect.literal.predicate for effect in effects}
        self.operators = [Operator(action, self.changing) for action in actions]
        self._conditional = {literal.predicate for literal, condition in effects if condition is not None}
        self._deleted_blindly = {
            literal.predicate
            for action in actions
            for literal, _ in action.effects
            for clause in action.precondition
            if not literal.positive and literal._replace(positive=True) not in clause.literals
        }

    def significant(self, goal: Condition) -> set[str]:
        """The predicates for a state's key.

        Whether a lamp is on is left out: no text or condition reads it, and the stock engine hides it.
        """
        clauses = [*goal, *(clause for action in self.definition.actions for clause in action.precondition)]
        required = {literal.predicate for clause in clauses for literal in clause.literals}
        return self.changing - {UNSEEN} - (self._conditional - required)

    def check(self, pattern: Pattern) -> None:
        """Refuse a text's condition if the stock engine would not answer it from the true facts.

        It writes from a copy of the facts, to which it applies even the effects whose condition fails, and
        in which `not_p` appears only if the planner found that `p` could ever hold.
        """
        predicate = pattern.predicate.removeprefix("not_")
        if predicate in self._conditional:
            raise unsupported(f"a text that depends on {predicate}, which a PDDL `when` changes")
        if predicate != pattern.predicate and predicate in self._deleted_blindly:
            raise unsupported(
                f"a text that depends on {pattern.predicate}, as {predicate} may never have held"
            )
        arity = self.definition.arities.get(predicate, len(pattern.variables))
        types = {kind for _, kind in pattern.variables}
        if arity != len(pattern.variables) or not types <= self.definition.supertypes.keys():
            raise unsupported(f"the arguments of {pattern.predicate} in the grammar, which the domain lacks")

    def apply(self, state: State, change: Change) -> State:
        state = dict(state)
        for facts, holds in ((change.deleted, False), (change.added, True)):
            for predicate, row in facts:
                for name, present in ((predicate, holds), (f"not_{predicate}", not holds)):
                    rows = state.get(name, EMPTY).rows
                    if (row in rows) != present:
                        state[name] = Table(rows ^ {row})
        return state


class _Game:
    """A parsed game. It keeps no state of play."""

    def __init__(self, domain: str, grammar: str, problem: str) -> None:
        self.domain, self._grammar = _domain(domain), parse_grammar(grammar)
        definition = self.domain.definition
        for pattern in sorted(self._grammar.patterns()):
            self.domain.check(pattern)
        for action in definition.actions:
            if action.name not in self._grammar.actions:
                raise unsupported(f"the PDDL action {action.name}, which the grammar lacks")
        parsed = parse_problem(problem, definition)
        self._goal = [Query(clause) for clause in parsed.goal]
        self.significant = self.domain.significant(parsed.goal)
        self.start = {predicate: Table(rows) for predicate, rows in parsed.facts.items()}
        for kind in definition.supertypes:
            members = [
                (name,) for name, own_type in parsed.types.items() if kind in definition.supertypes[own_type]
            ]
            self.start[type_predicate(kind)] = Table(members)
        ids = {name for key, rows in parsed.facts.items() if key != "=" for row in rows for name in row}
        self._entities = {
            key: Entity(key, parsed.types[key], name, definition.supertypes[parsed.types[key]])
            for key, name in display_names(ids).items()
        }
        self._commands: dict[_Move, str] = {}
        self._changing = self.domain.changing | {f"not_{name}" for name in self.domain.changing}
        self.intro = Writer(self._grammar, self._entities, self.start).write((Reference("intro"),), {})

    def won(self, state: State) -> bool:
        return any(query.run(state) for query in self._goal)

    def moves(self, state: State) -> dict[str, set[_Move]]:
        """The admissible commands, each with the actions that it words."""
        moves: dict[str, set[_Move]] = {}
        for operator in self.domain.operators:
            for arguments in operator.arguments(state):
                move = (operator, arguments)
                moves.setdefault(self._commands.get(move) or self._command(state, move), set()).add(move)
        return moves

    def play(self, state: State, move: _Move) -> tuple[Change, str]:
        """What a move changes, and its feedback."""
        operator, arguments = move
        change = operator.change(state, arguments)
        writer = Writer(self._grammar, self._entities, self.domain.apply(state, change))
        return change, _write(writer, self._grammar.actions[operator.action.name].feedback, move)

    def _command(self, state: State, move: _Move) -> str:
        writer = Writer(self._grammar, self._entities, state)
        command = _write(writer, self._grammar.actions[move[0].action.name].command, move)
        if writer.predicates.isdisjoint(self._changing):
            self._commands[move] = command
        return command


_domain = lru_cache(maxsize=8)(_Domain)
_game = lru_cache(maxsize=256)(_Game)


def _write(writer: Writer, text: Text, move: _Move) -> str:
    operator, arguments = move
    pairs = zip(operator.action.parameters.items(), arguments, strict=True)
    return writer.write(text, {(variable[1:], kind): (name, kind) for (variable, kind), name in pairs})


def display_names(ids: Collection[str]) -> dict[str, str]:
    """ALFWorld's name for each object: `mug_bar_...` is `mug 2`, counting down in the order of the ids."""
    names = {}
    counts: Counter[str] = Counter()
    for key in sorted(ids, reverse=True):
        kind, numbered, _ = key.partition("_bar_")
        for word, sign in (("_minus_", "-"), ("_plus_", "+"), ("_dot_", "."), ("_comma_", ",")):
            kind = kind.replace(word, sign)
        if numbered:
            kind += "basin" if "basin" in key else ""
            counts[kind] += 1
        names[key] = f"{kind} {counts[kind] if numbered else ''}"
    return names
