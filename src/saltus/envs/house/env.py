"""The `house` environment: task generation, observations and command parsing."""

import copy
import random
import re
from functools import cache
from typing import Annotated, Self

from pydantic import Field

from saltus.envs.contract import Observation, Outcome, Split, split_of
from saltus.envs.house import world as rules
from saltus.envs.house.world import NEEDS, TREATMENTS, Command, Kind, Thing, World
from saltus.records import Task
from saltus.seeds import derive

THINGS = (
    *("apple", "bean", "carrot", "corn", "egg", "fish", "lemon", "onion", "pear", "pepper", "potato"),
    *("tomato", "bottle", "bowl", "cup", "dish", "fork", "jar", "mug", "pan", "plate", "pot", "spoon"),
    "tray",
)
TASKS_DRAWN = 5000
RULES = (
    "Commands: go to PLACE, open PLACE, take THING, place THING, clean THING at sink, heat THING at stove."
)

SYNONYMS = {
    **dict.fromkeys(("walk", "goto"), "go"),
    **dict.fromkeys(("get", "grab", "pick"), "take"),
    **dict.fromkeys(("drop", "put"), "place"),
    "wash": "clean",
    "warm": "heat",
}
FILLERS = {"a", "an", "the", "at", "down", "from", "in", "into", "on", "onto", "to", "up", "with"}
MARKS = {treatment.mark for treatment in TREATMENTS}


class House:
    """Find a thing, clean or heat it if the goal says so, and bring it to a place. Only that earns reward, 1.

    `places` counts those to be searched, without the sink and the stove. With `closed`, some are containers.
    """

    version = "1"
    instant = True
    instructions = RULES

    def __init__(
        self,
        kinds: Annotated[tuple[Kind, ...], Field(min_length=1)] = ("place", "clean", "heat", "clean_heat"),
        places: Annotated[int, Field(ge=2, le=6)] = 4,
        closed: bool = True,
        max_steps: Annotated[int, Field(ge=1)] = 20,
    ) -> None:
        self.kinds, self.places, self.closed, self.max_steps = frozenset(kinds), places, closed, max_steps

    def tasks(self, split: Split) -> list[Task]:
        return list(_generate(self.kinds, self.places, self.closed)[split])

    def reset(self, task: Task, seed: int) -> Observation:
        self.world = _set_up(task)
        self.instructions = _brief(self.world)
        self.steps = 0
        return self._look()

    def step(self, action: str) -> Outcome:
        self.steps += 1
        out_of_steps = self.steps >= self.max_steps
        command = _parse(action, self.world.here)
        if command is None or command not in rules.legal(self.world):
            return Outcome(self._look("Cannot do that. "), truncated=out_of_steps, success=False, valid=False)
        self.world = rules.apply(self.world, command)
        if self.world.won:
            return Outcome(Observation("Done.", state=self._state()), 1.0, terminated=True, success=True)
        return Outcome(self._look(), truncated=out_of_steps, success=False)

    def expert(self) -> str:
        return str(rules.advise(self.world))

    def fork(self) -> Self:
        return copy.copy(self)  # The world is immutable.

    def _look(self, remark: str = "") -> Observation:
        return Observation(
            remark + _view(self.world), tuple(map(str, rules.legal(self.world))), self._state()
        )

    def _state(self) -> str:
        things = ",".join(f"{thing}@{thing.place}" for thing in self.world.things)
        return f"{self.world.here}|{things}|{','.join(sorted(self.world.unseen))}"


def _brief(world: World) -> str:
    """Write the system prompt. The rules come first, so that all tasks share that prefix."""
    return f"{RULES} Goal: bring {world.goal} to {world.goal.place}. Places: {', '.join(world.places)}."


def _view(world: World) -> str:
    """Write the observation, tersely, since every token costs compute at each update."""
    contents = "closed" if world.closed else ", ".join(map(str, world.in_view)) or "nothing"
    return f"At {world.here}: {contents}." + (f" Holding {world.carried}." if world.carried else "")


def _parse(action: str, here: str) -> Command | None:
    """Parse a free-text command, legal or not. It may end with a place, if that is where the player is."""
    words = [word for word in re.findall(r"\w+", action.lower()) if word not in FILLERS]
    nouns = [word for word in words[1:] if word not in MARKS]
    if not nouns or nouns[1:] not in ([], [here]):
        return None
    return Command(SYNONYMS.get(words[0], words[0]), nouns[0])


@cache
def _generate(kinds: frozenset[Kind], places: int, closed: bool) -> dict[Split, list[Task]]:
    """Sample distinct tasks, and split them by goal.

    The layout and the settings play no part in the split: a held-out goal is never trained on in any house.
    """
    ordered = sorted(kinds)
    appliances = [t.appliance for t in TREATMENTS if any(t in NEEDS[kind] for kind in kinds)]
    rng = random.Random(derive("house", *ordered, places, closed))
    sampled = (_sample_task(rng, rng.choice(ordered), places, closed, appliances) for _ in range(TASKS_DRAWN))
    splits: dict[Split, list[Task]] = {"train": [], "validation": [], "test": []}
    for task in {task.id: task for task in sampled}.values():
        splits[split_of("{kind} {thing} {target}".format_map(task.data))].append(task)
    return splits


def _sample_task(rng: random.Random, kind: Kind, places: int, closed: bool, appliances: list[str]) -> Task:
    # Every number of containers is equally likely, or the longest searches would hardly occur.
    containers = rng.randint(0, places) if closed else 0
    stores = rng.sample(rules.CONTAINERS, containers) + rng.sample(rules.SURFACES, places - containers)
    rng.shuffle(stores)
    source, target = rng.sample(stores, 2)
    thing, *others = rng.sample(THINGS, places)
    # Sorted by name, so that the order in which things are shown does not give the wanted one away.
    things = dict(sorted([(thing, source), *((other, rng.choice(stores)) for other in others)]))
    data = {"kind": kind, "thing": thing, "target": target, "places": stores + appliances, "things": things}
    return Task(f"{kind}-{thing}-{target}-{derive(data):08x}", data)


def _set_up(task: Task) -> World:
    data = task.data
    return World(
        goal=Thing(data["thing"], data["target"], frozenset(NEEDS[data["kind"]])),
        places=tuple(data["places"]),
        things=tuple(Thing(name, place) for name, place in sorted(data["things"].items())),
        # An appliance starts empty in every task, so there is nothing to discover there.
        unseen=frozenset(data["places"]) - {treatment.appliance for treatment in TREATMENTS},
    )
