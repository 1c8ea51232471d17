"""A compact record of what an ALFWorld player has seen and done, kept from the game's text alone."""

import re
from collections import Counter
from collections.abc import Iterable

GOAL = "Your task is to: "
MAX_SEEN = 3
"""The notes list at most this many objects at other places."""

_NAME = re.compile(r"[a-z]+ \d+")
_CONTENTS = re.compile(r"(?:On the|The) ([a-z]+ \d+)(?:,| is open\. In it,) you see (.*)")
_CLOSED = re.compile(r"The ([a-z]+ \d+) is closed")
_ADJECTIVES = ("clean", "hot", "cool", "lit", "placed")
_EFFECTS = {"clean": ("clean", ""), "heat": ("hot", "cool"), "cool": ("cool", "hot"), "use": ("lit", "")}
"""For each verb, the adjective that it gives to its object and the one that it takes away."""


def names_in(text: str) -> list[str]:
    """The numbered objects and places that a text mentions, such as "cabinet 2"."""
    return _NAME.findall(text)


def kind_of(name: str) -> str:
    return name.partition(" ")[0]


def in_order(names: Iterable[str]) -> list[str]:
    """Sorts names by kind and then by number, so that "drawer 2" comes before "drawer 10"."""
    return sorted(names, key=lambda name: (kind_of(name), int(name.partition(" ")[2])))


class Notes:
    """Reads the game's opening text, and then each command with its reply. `str` gives the observation.

    Only objects that the task names are recorded, and whatever is held.
    """

    def __init__(self, opening: str) -> None:
        room, _, task = opening.partition(GOAL)
        self.task = task.strip()
        self._task_words = set(re.findall("[a-z]+", self.task.lower()))
        self.places = in_order(names_in(room.partition("Next to it")[0]))
        self.searched: set[str] = set()
        """The places whose contents the game has described."""
        self.closed: set[str] = set()
        self.location: str | None = None
        """The place last described. Others may be in reach, since several can share a location."""
        self.holding: str | None = None
        self.carried_to: set[str] = set()
        """The places that the player has looked into since last taking an object."""
        self.place_of: dict[str, str] = {}
        self._adjectives: dict[str, set[str]] = {}

    def update(self, command: str, reply: str) -> None:
        names = names_in(command)
        if reply.startswith("Nothing happens") or not names:
            return
        verb, name = command.partition(" ")[0], names[0]
        if contents := _CONTENTS.search(reply):
            self._see(contents[1], names_in(contents[2]))
        elif closed := _CLOSED.search(reply):
            self.location = closed[1]
            self.closed.add(closed[1])
        elif verb == "close":
            self.closed.add(name)
        elif verb == "take":
            self.holding, self.carried_to = name, set()
            self.place_of.pop(name, None)
            self._describe(name, "", "placed")
        elif verb in ("put", "move"):
            self.holding = None
            if kind_of(name) in self._task_words:
                self.place_of[name] = names[-1]
                self._describe(name, "placed", "")
        elif verb in _EFFECTS:
            self._describe(name, *_EFFECTS[verb])

    def has(self, name: str, adjective: str) -> bool:
        return adjective in self._adjectives.get(name, ())

    def here(self) -> list[str]:
        """The recorded objects at the player's place."""
        return in_order(name for name, place in self.place_of.items() if place == self.location)

    def elsewhere(self) -> list[str]:
        """The recorded objects at other places. Those that the player put down come last."""
        names = in_order(name for name, place in self.place_of.items() if place != self.location)
        return sorted(names, key=lambda name: self.has(name, "placed"))

    def __str__(self) -> str:
        """The lines that change least come first, so that successive prompts share a long prefix."""
        lines = [] if self._is_carrying_to_a_place() else [f"Unsearched: {self._unsearched() or 'nothing'}"]
        if seen := self._seen():
            lines.append(f"Seen: {seen}")
        heading = f"At {self.location or 'start'}{' closed' * (self.location in self.closed)}"
        here = self._labels(self.here())
        if not here and self.location and self.location not in self.closed and not self.holding:
            here = "nothing"
        lines.append(f"{heading}: {here}" if here else heading)
        if self.holding:
            lines.append(f"Holding {self._labels([self.holding])}")
        return "\n".join(lines)

    def _is_carrying_to_a_place(self) -> bool:
        """Places need no finding, so then the search is left out, and episodes share their prompts."""
        return bool(self.holding) and any(kind_of(place) in self._task_words for place in self.places)

    def _see(self, place: str, names: list[str]) -> None:
        self.location = place
        self.searched.add(place)
        self.carried_to.add(place)
        self.closed.discard(place)
        for name in names:
            # An object that starts in two places is still listed in the second after it has been moved.
            if kind_of(name) in self._task_words and name != self.holding and not self.has(name, "placed"):
                self.place_of[name] = place

    def _describe(self, name: str, gained: str, lost: str) -> None:
        self._adjectives[name] = (self._adjectives.get(name, set()) | {gained}) - {lost, ""}

    def _labels(self, names: list[str]) -> str:
        return " ".join(
            word for name in names for word in (*(a for a in _ADJECTIVES if self.has(name, a)), name)
        )

    def _unsearched(self) -> str:
        """List the kinds of place not yet begun, and then the next place of each kind that has been."""
        lowest: dict[str, str] = {}
        for place in self.places:
            if place not in self.searched:
                lowest.setdefault(kind_of(place), place)
        begun = {kind_of(place) for place in self.searched}
        untouched = [kind for kind in lowest if kind not in begun]
        return " ".join(untouched + [place for kind, place in lowest.items() if kind in begun])

    def _seen(self) -> str:
        """Takes from each group in turn, so that many pens hide neither the lamp nor a placed pen."""
        names = self.elsewhere()
        counts: Counter[tuple[str, bool]] = Counter()
        rank = {}
        for name in names:
            group = kind_of(name), self.has(name, "placed")
            rank[name] = counts[group]
            counts[group] += 1
        listed = sorted(names, key=rank.__getitem__)[:MAX_SEEN]
        by_place: dict[str, list[str]] = {}
        for name in names:
            if name in listed:
                by_place.setdefault(self.place_of[name], []).append(name)
        return ", ".join(f"{self._labels(group)} at {place}" for place, group in by_place.items())
