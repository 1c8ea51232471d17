"""ALFWorld's games on disk: listing them, holding out rooms, and making more tasks from them.

A task's id is its game's folder, as in `train/GOAL/TRIAL`. An extra task's id is `GAME+DONOR`: the room and
objects of one game, with the goal of another.
"""

import json
import random
import re
from collections import Counter, defaultdict
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from saltus.envs.adapters.alfworld.notes import GOAL
from saltus.envs.adapters.alfworld.simulator import PARTS
from saltus.envs.contract import Split
from saltus.errors import SaltusError
from saltus.seeds import derive

RELEASE = "json_2.1.1"
TEST_FOLDERS = ("valid_seen", "valid_unseen")  # What ALFWorld calls validation is what papers report.
TYPES = {
    "pick_and_place_simple": "pick",
    "look_at_obj_in_light": "look",
    "pick_clean_then_place_in_recep": "clean",
    "pick_heat_then_place_in_recep": "heat",
    "pick_cool_then_place_in_recep": "cool",
    "pick_two_obj_and_place": "pick2",
}


class Treatment(NamedTuple):
    """What a type of task asks to be done to its object, and the PDDL predicates for "can be" and "is"."""

    adjective: str
    tool: str
    ability: str
    result: str


TREATMENTS = {
    "clean": Treatment("clean", "sinkbasin", "cleanable", "isclean"),
    "heat": Treatment("hot", "microwave", "heatable", "ishot"),
    "cool": Treatment("cool", "fridge", "coolable", "iscool"),
}

_SENTENCE = re.compile(rf'{GOAL}[^"]*')
_FACT = re.compile(r"\((\w+) ([^\s()]+)(?: ([^\s()]+))?\)")


class Goal(NamedTuple):
    type: str
    target: str
    """The kind of object."""
    destination: str
    """The kind of place, or for the type "look", the kind of lamp."""


class Item(NamedTuple):
    kind: str
    traits: frozenset[str]
    """The predicates that hold of the object, such as "heatable"."""


class Place(NamedTuple):
    kind: str
    openable: bool
    items: list[Item]


class Layout:
    """The initial placement of objects. These are hidden facts, which no player may be shown."""

    def __init__(self, problem: str) -> None:
        problem = problem.lower()
        traits: defaultdict[str, set[str]] = defaultdict(set)
        pairs: defaultdict[str, list[tuple[str, str]]] = defaultdict(list)
        for predicate, first, second in _FACT.findall(
            problem, problem.find("(:init"), problem.find("(:goal")
        ):
            if second:
                pairs[predicate].append((first, second.removesuffix("type")))
            else:
                traits[first].add(predicate)
        self.fits = {(item, place.removesuffix("type")) for place, item in pairs["cancontain"]}
        """The pairs of a kind of object and a kind of place that accepts it."""
        place_kinds, item_kinds = dict(pairs["receptacletype"]), dict(pairs["objecttype"])
        places = {
            name: Place(place_kinds[name], "openable" in traits[name], [])
            for name, _ in pairs["receptacleatlocation"]
            if name in place_kinds
        }
        items = {}
        for name, place in pairs["inreceptacle"]:
            if place in places and name in item_kinds:
                items[name] = Item(item_kinds[name], frozenset(traits[name]))
                places[place].items.append(items[name])
        self.places = list(places.values())
        self._items, self._places = defaultdict(list), defaultdict(list)
        for item in items.values():
            self._items[item.kind].append(item)
        for receptacle in self.places:
            self._places[receptacle.kind].append(receptacle)

    def allows(self, goal: Goal) -> bool:
        """Whether the goal can be reached here, and is not met from the start."""
        targets = [item for item in self._items.get(goal.target, ()) if "pickupable" in item.traits]
        needed = 2 if goal.type == "pick2" else 1
        if len(targets) < needed:
            return False
        if goal.type == "look":
            return any("toggleable" in lamp.traits for lamp in self._items.get(goal.destination, ()))
        if goal.destination not in self._places or (goal.target, goal.destination) not in self.fits:
            return False
        wanted = set()
        if treatment := TREATMENTS.get(goal.type):
            if treatment.tool not in self._places or any(treatment.ability not in t.traits for t in targets):
                return False
            wanted = {treatment.result}
        return all(
            sum(item.kind == goal.target and wanted <= item.traits for item in place.items) < needed
            for place in self._places[goal.destination]
        )


def goal_of(task_id: str) -> Goal:
    """Reads a goal folder's name, which is `TYPE-OBJECT-CONTAINER-DESTINATION-ROOM`."""
    task_type, target, _, destination, _ = task_id.split("/")[-2].lower().split("-")
    return Goal(TYPES[task_type], target, destination)


def type_of(task_id: str) -> str:
    return TYPES[task_id.split("/")[-2].partition("-")[0]]


def room_of(task_id: str) -> str:
    return task_id.split("/")[1].rpartition("-")[2]


@dataclass(frozen=True)
class Games:
    """The games in a `json_2.1.1` folder, with a share of the training rooms held out for validation."""

    folder: Path
    validation_share: float = 0.0

    @classmethod
    def under(cls, root: Path, validation_share: float = 0.0) -> "Games":
        """`root` is the folder above `json_2.1.1`, or that folder itself."""
        is_release = not (root / RELEASE).is_dir() and (
            root.name == RELEASE or any((root / name).is_dir() for name in TEST_FOLDERS)
        )
        return cls(root if is_release else root / RELEASE, validation_share)

    def split_of(self, task_id: str) -> Split:
        if not task_id.startswith("train/"):
            return "test"
        return "validation" if derive("room", room_of(task_id)) < self.validation_share * 2**31 else "train"

    def official(self, split: Split) -> list[str]:
        """The ids of the games that ALFWorld's own loader keeps."""
        if split == "validation" and not self.validation_share:
            return []
        games = []
        for name in TEST_FOLDERS if split == "test" else ("train",):
            files = sorted((self.folder / name).glob("*/*/game.tw-pddl"))
            ids = ["/".join(file.parts[-4:-1]) for file in files]
            if not any(map(self._playable, ids)):
                cause = "has no games" if (self.folder / name).is_dir() else "does not exist"
                raise SaltusError(
                    f"{self.folder / name} {cause}; env.root must hold {RELEASE}, with train, "
                    f"{' and '.join(TEST_FOLDERS)} in it, as after alfworld-download --data-dir FOLDER"
                )
            games += [game for game in ids if self.split_of(game) == split and self._playable(game)]
        if not games:
            raise SaltusError(
                f"env.validation_share={self.validation_share:g} gives the {split} split no games; "
                + ("lower it" if split == "train" else "raise it, or set it to 0 for no validation")
            )
        return games

    def extra(self, games: list[str], limit: int) -> list[str]:
        """Up to `most` more tasks for each game, with types about as frequent as in the training games."""
        if not (games and limit):
            return []
        training = self.official("train")
        donors: defaultdict[Goal, list[str]] = defaultdict(list)
        for donor in training:
            donors[goal_of(donor)].append(donor)
        type_counts = Counter(map(type_of, training))
        options: dict[str, dict[str, list[Goal]]] = {task_type: {} for task_type in type_counts}
        for game, layout in zip(games, self.layouts(games), strict=True):
            own_goal = goal_of(game)
            goals = [goal for goal in donors if goal != own_goal and layout.allows(goal)]
            random.Random(derive("goals", game)).shuffle(goals)
            for goal in goals:
                options[goal.type].setdefault(game, []).append(goal)
        shares = {task_type: count / len(training) for task_type, count in type_counts.items()}
        return sorted(
            f"{game}+{donors[goal][derive('donor', game, *goal) % len(donors[goal])]}"
            for game, goal in _deal(options, shares, len(games), limit)
        )

    def layouts(self, games: Iterable[str]) -> Iterable[Layout]:
        return (Layout(self._read(game)["pddl_problem"]) for game in games)

    def load(self, task_id: str) -> dict[str, Any]:
        """The task's game, in the form of a `game.tw-pddl` file."""
        game_id, _, donor_id = task_id.partition("+train/")
        game = self._read(game_id)
        if donor_id:
            donor = self._read(f"train/{donor_id}")
            sentence = _SENTENCE.findall(donor["grammar"])[0]
            game["grammar"] = _SENTENCE.sub(lambda _: sentence, game["grammar"])
            goal = "".join(donor["pddl_problem"].partition("(:goal")[1:])
            game["pddl_problem"] = game["pddl_problem"].partition("(:goal")[0] + goal
            game.pop("walkthrough", None)
        return game

    def _playable(self, game: str) -> bool:
        goal = game.split("/")[1]
        is_supported = goal.partition("-")[0] in TYPES and "Sliced" not in goal
        return is_supported and bool(self._read(game).get("solvable"))

    def _read(self, game: str) -> dict[str, Any]:
        file, parts = self.folder / game / "game.tw-pddl", {}
        with suppress(TypeError, ValueError):
            parts = dict(json.loads(file.read_bytes()))
        is_whole = all(isinstance(parts.get(name), str) for name in PARTS)
        if not parts or (parts.get("solvable") and not is_whole):
            raise SaltusError(
                f"{file} is damaged; run alfworld-download --force --data-dir {self.folder.parent}"
            )
        return parts


def _deal(
    options: dict[str, dict[str, list[Goal]]], shares: dict[str, float], game_count: int, rounds: int
) -> list[tuple[str, Goal]]:
    """Deals out about one goal for each game in each round, and removes them from `options[type][game]`.

    Each type gets its share, in the games that have fewest so far. Types that few games allow choose first.
    """
    rng = random.Random(0)
    dealt: list[tuple[str, Goal]] = []
    by_game: Counter[str] = Counter()
    by_type: Counter[str] = Counter()
    for round_number in range(1, rounds + 1):
        for task_type in sorted(options, key=lambda task_type: len(options[task_type])):
            goals, quota = options[task_type], round(shares[task_type] * game_count * round_number)
            while by_type[task_type] < quota:
                games = [game for game in goals if goals[game] and by_game[game] < rounds]
                if not games:
                    break
                games.sort(key=lambda game: (by_game[game], rng.random()))
                for game in games[: quota - by_type[task_type]]:
                    dealt.append((game, goals[game].pop()))
                    by_game[game] += 1
                    by_type[task_type] += 1
    return dealt
