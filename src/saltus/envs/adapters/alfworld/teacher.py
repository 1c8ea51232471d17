"""A scripted ALFWorld player that searches. It reads only the notes and the admissible commands."""

import random
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from typing import NamedTuple

from saltus.envs.adapters.alfworld.notes import Notes, in_order, kind_of, names_in
from saltus.envs.adapters.alfworld.tasks import TREATMENTS, Goal, Layout
from saltus.errors import SaltusError
from saltus.seeds import derive

SMOOTHING = 4.0
"""The weight, in places observed, of what all objects say about a kind of place."""

_SENTENCES = {
    "pick": r"put (?:an?|some) (\w+) [io]n (\w+)",
    "pick2": r"(?:put|find) two (\w+) (?:and put them )?in (\w+)",
    "look": r"(?:look at|examine the) (\w+) (?:under|with) the (\w+)",
    **{
        verb: rf"(?:put a {treatment.adjective}|{verb} some) (\w+) (?:and put it )?in (\w+)"
        for verb, treatment in TREATMENTS.items()
    },
}


class Prior:
    """Where each kind of object tends to be, counted from some games."""

    def __init__(self, layouts: Iterable[Layout]) -> None:
        self._places: Counter[tuple[str, str]] = Counter()
        self._hits: Counter[tuple[str, str]] = Counter()
        self._fits: set[tuple[str, str]] = set()
        self._openable: set[str] = set()
        for layout in layouts:
            self._fits |= layout.fits
            self._openable |= {place.kind for place in layout.places if place.openable}
            targets = {item.kind for place in layout.places for item in place.items}
            for place in layout.places:
                self._places.update((target, place.kind) for target in targets)
                self._hits.update({(item.kind, place.kind) for item in place.items})
        places: Counter[str] = Counter()
        hits: Counter[str] = Counter()
        for pair in self._fits:
            places[pair[1]] += self._places[pair]
            hits[pair[1]] += self._hits[pair]
        self._base_rates = {kind: (hits[kind] + 1) / (count + 2) for kind, count in places.items()}

    def score(self, target: str, place: str) -> float:
        """The chance that one place of this kind has the object, per step that it takes to look."""
        pair = target, place
        base_rate = self._base_rates.get(place, 0.1) * (1 if pair in self._fits else 0.01)
        chance = (self._hits[pair] + SMOOTHING * base_rate) / (self._places[pair] + SMOOTHING)
        return chance / (2 if place in self._openable else 1)

    def ranked(
        self, target: str, places: Iterable[str], temperature: float = 0.0, seed: int = 0
    ) -> list[str]:
        """The likeliest kind of place first, and each kind in ascending number.

        With a `temperature`, the kinds are sampled in proportion to `score ** (1 / temperature)`. One `seed`
        keeps them in one order, however many places are left.
        """

        def key(place: str) -> float:
            kind = kind_of(place)
            noise = random.Random(derive(seed, target, kind)).expovariate(1) if temperature else 1.0
            return noise**temperature / self.score(target, kind)

        return sorted(in_order(places), key=key)


class Move(NamedTuple):
    """A command without its wording, which differs between releases of the games."""

    verb: str
    name: str
    place: str | None = None


def parse_goal(sentence: str) -> Goal:
    for task_type, pattern in _SENTENCES.items():
        if match := re.fullmatch(pattern, sentence.lower().rstrip(".")):
            return Goal(task_type, match[1], match[2])
    raise SaltusError(
        f"the teacher cannot read the task {sentence!r}; set env.expert=planner and env.engine=stock"
    )


def next_command(
    notes: Notes, commands: Sequence[str], prior: Prior, temperature: float = 0.0, seed: int = 0
) -> str:
    """The teacher's choice among the admissible `commands`. It has no state, so it can start anywhere."""
    admissible = {}
    for command in commands:
        if names := names_in(command):
            verb = command.partition(" ")[0]
            admissible[Move("put" if verb == "move" else verb, *names[:2])] = command
    places = in_order({*notes.places, *(move.name for move in admissible if move.verb == "go")})
    moves = _Teacher(
        notes, parse_goal(notes.task), places, partial(prior.ranked, temperature=temperature, seed=seed)
    ).moves()
    return next((admissible[move] for move in moves if move in admissible), commands[0])


class _Teacher:
    """Yields moves from best to worst, of which the first admissible one is played."""

    def __init__(
        self, notes: Notes, goal: Goal, places: list[str], ranked: Callable[[str, set[str]], list[str]]
    ) -> None:
        self.notes, self.goal, self.places, self.ranked = notes, goal, places, ranked

    def moves(self) -> Iterator[Move]:
        carried, treatment = self.notes.holding, TREATMENTS.get(self.goal.type)
        if carried is None:
            yield from self._find(self.goal.target, "take", self._delivered_to())
        elif kind_of(carried) != self.goal.target:
            yield from self._discard(carried)
        elif self.goal.type == "look":
            yield from self._find(self.goal.destination, "use")
        elif treatment and not self.notes.has(carried, treatment.adjective):
            tools = self._places_of(treatment.tool)
            yield from (Move(self.goal.type, carried, tool) for tool in tools)
            yield from (Move("go", tool) for tool in tools)
        else:
            yield from self._deliver(carried)
        # The game offers no `go to` for a place that shares the player's location, so step away first.
        yield from (Move("go", place) for place in self.places)

    def _find(self, kind: str, verb: str, leave_in: str | None = None) -> Iterator[Move]:
        notes = self.notes
        for name in notes.here() + notes.elsewhere():
            if kind_of(name) == kind and (place := notes.place_of[name]) != leave_in:
                yield Move(verb, name, place if verb == "take" else None)
                yield Move("open", place)
                yield Move("go", place)
        if notes.location:
            yield Move("open", notes.location)
        unsearched = self.ranked(kind, set(self.places) - notes.searched)
        yield from (Move("go", place) for place in unsearched)

    def _deliver(self, carried: str) -> Iterator[Move]:
        started = self._delivered_to()
        places = [started] if started else self._places_of(self.goal.destination)
        for place in sorted(places, key=lambda place: place != self.notes.location):
            yield Move("put", carried, place)
            yield Move("open", place)
            yield Move("go", place)

    def _discard(self, carried: str) -> Iterator[Move]:
        """Puts down a wrong object. Not every place accepts it, so the likeliest are tried in turn."""
        yield from (Move("put", carried, place) for place in [self.notes.location, *self.places])
        if self.notes.location:
            yield Move("open", self.notes.location)
        untried = self.ranked(kind_of(carried), set(self.places) - self.notes.carried_to)
        yield from (Move("go", place) for place in untried)

    def _delivered_to(self) -> str | None:
        """Where the first of two objects was put. The second must go to the very same place."""
        if self.goal.type != "pick2":
            return None
        places = in_order(
            place
            for name, place in self.notes.place_of.items()
            if (kind_of(name), kind_of(place)) == (self.goal.target, self.goal.destination)
            and self.notes.has(name, "placed")
        )
        return places[0] if places else None

    def _places_of(self, kind: str) -> list[str]:
        return [place for place in self.places if kind_of(place) == kind]
