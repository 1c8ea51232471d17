"""The rules of the house, and an expert policy. A `World` is immutable, so a command gives a new one."""

from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

Kind = Literal["place", "clean", "heat", "clean_heat"]

SURFACES = ("bed", "bench", "chair", "counter", "desk", "shelf", "sofa", "table")
CONTAINERS = ("box", "cabinet", "chest", "closet", "drawer", "fridge")  # Closed until the player opens them.
DOOR, HAND = "door", "hand"


class Treatment(NamedTuple):
    verb: str
    appliance: str
    mark: str


CLEAN, HEAT = Treatment("clean", "sink", "clean"), Treatment("heat", "stove", "hot")
TREATMENTS = (CLEAN, HEAT)
NEEDS: dict[Kind, tuple[Treatment, ...]] = {
    "place": (),
    "clean": (CLEAN,),
    "heat": (HEAT,),
    "clean_heat": (CLEAN, HEAT),
}


class Command(NamedTuple):
    verb: str
    noun: str

    def __str__(self) -> str:
        return f"go to {self.noun}" if self.verb == "go" else f"{self.verb} {self.noun}"


class Thing(NamedTuple):
    name: str
    place: str
    """The name of a place, or `HAND`."""
    treated: frozenset[Treatment] = frozenset()

    def __str__(self) -> str:
        return " ".join(
            [*(treatment.mark for treatment in TREATMENTS if treatment in self.treated), self.name]
        )


@dataclass(frozen=True, slots=True)
class World:
    """One state, including what the player has yet to discover."""

    goal: Thing
    """The target thing, as it should end up."""
    places: tuple[str, ...]
    things: tuple[Thing, ...]
    unseen: frozenset[str]
    """The places that the player has not looked into. Only the player moves things, so the rest are known."""
    here: str = DOOR

    @property
    def closed(self) -> bool:
        # Arriving shows what is on a surface, so only a container can be here and yet unseen.
        return self.here in self.unseen

    @property
    def carried(self) -> Thing | None:
        return next((thing for thing in self.things if thing.place == HAND), None)

    @property
    def in_view(self) -> list[Thing]:
        return [] if self.closed else [thing for thing in self.things if thing.place == self.here]

    @property
    def won(self) -> bool:
        name, target, needs = self.goal
        return any(
            thing.name == name and thing.place == target and thing.treated >= needs for thing in self.things
        )


def legal(world: World) -> list[Command]:
    """List every command that would change the world. None depends on the goal, or on what is unseen."""
    commands = [Command("go", place) for place in world.places if place != world.here]
    if world.closed:
        commands.append(Command("open", world.here))
    elif carried := world.carried:
        commands += [
            Command(treatment.verb, carried.name)
            for treatment in TREATMENTS
            if treatment.appliance == world.here and treatment not in carried.treated
        ]
        commands.append(Command("place", carried.name))
    else:
        commands += [Command("take", thing.name) for thing in world.in_view]
    return commands


def apply(world: World, command: Command) -> World:
    """Return the world after a legal command."""
    verb, noun = command
    if verb == "go" and noun in CONTAINERS:
        return replace(world, here=noun)
    if verb in ("go", "open"):
        return replace(world, here=noun, unseen=world.unseen - {noun})
    treated = {treatment for treatment in TREATMENTS if treatment.verb == verb}
    place = world.here if verb == "place" else HAND
    things = (Thing(noun, place, old.treated | treated) if old.name == noun else old for old in world.things)
    return replace(world, things=tuple(things))


def advise(world: World) -> Command:
    """Search the places in the order listed, take the thing, clean it, heat it, and bring it to its place.

    It knows only what the transcript shows, so a learner can imitate it.
    """
    goal, carried = world.goal, world.carried
    target = next((t for t in world.things if t.name == goal.name and t.place not in world.unseen), None)
    if carried and carried.name != goal.name:
        return _do_at(world, world.here, Command("place", carried.name))
    if target is None:
        if world.closed:
            return Command("open", world.here)
        return Command("go", next(place for place in world.places if place in world.unseen))
    if target.place != HAND:
        return _do_at(world, target.place, Command("take", goal.name))
    for treatment in TREATMENTS:
        if treatment in goal.treated - target.treated:
            return _do_at(world, treatment.appliance, Command(treatment.verb, goal.name))
    return _do_at(world, goal.place, Command("place", goal.name))


def _do_at(world: World, place: str, command: Command) -> Command:
    """Return `command`, or the next step towards being able to give it at `place`."""
    if world.here != place:
        return Command("go", place)
    return Command("open", place) if world.closed else command
