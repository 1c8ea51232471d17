"""The rules of the house, and how to win by them. A world never changes: a command gives a new one."""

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
    at: str
    """A place, or `HAND`."""
    treated: frozenset[Treatment] = frozenset()

    def __str__(self) -> str:
        return " ".join(
            [*(treatment.mark for treatment in TREATMENTS if treatment in self.treated), self.name]
        )


@dataclass(frozen=True, slots=True)
class World:
    """One situation, with what the player has yet to discover."""

    goal: Thing
    """A thing as it should end up."""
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
    def held(self) -> Thing | None:
        return next((thing for thing in self.things if thing.at == HAND), None)

    @property
    def in_view(self) -> list[Thing]:
        return [] if self.closed else [thing for thing in self.things if thing.at == self.here]

    @property
    def won(self) -> bool:
        name, target, needs = self.goal
        return any(
            thing.name == name and thing.at == target and thing.treated >= needs for thing in self.things
        )


def legal(world: World) -> list[Command]:
    """Every command that would change the world. None depends on the goal, or on what is unseen."""
    commands = [Command("go", place) for place in world.places if place != world.here]
    if world.closed:
        commands.append(Command("open", world.here))
    elif held := world.held:
        commands += [
            Command(treatment.verb, held.name)
            for treatment in TREATMENTS
            if treatment.appliance == world.here and treatment not in held.treated
        ]
        commands.append(Command("place", held.name))
    else:
        commands += [Command("take", thing.name) for thing in world.in_view]
    return commands


def apply(world: World, command: Command) -> World:
    """The world after a legal command."""
    verb, noun = command
    if verb == "go" and noun in CONTAINERS:
        return replace(world, here=noun)
    if verb in ("go", "open"):
        return replace(world, here=noun, unseen=world.unseen - {noun})
    treated = {treatment for treatment in TREATMENTS if treatment.verb == verb}
    at = world.here if verb == "place" else HAND
    things = (Thing(noun, at, old.treated | treated) if old.name == noun else old for old in world.things)
    return replace(world, things=tuple(things))


def advise(world: World) -> Command:
    """Search the places in the order listed, take the thing, clean it, heat it, and bring it to its place.

    It knows only what the transcript shows, so a learner can imitate it.
    """
    goal, held = world.goal, world.held
    found = next((t for t in world.things if t.name == goal.name and t.at not in world.unseen), None)
    if held and held.name != goal.name:
        return _do_at(world, world.here, Command("place", held.name))
    if found is None:
        if world.closed:
            return Command("open", world.here)
        return Command("go", next(place for place in world.places if place in world.unseen))
    if found.at != HAND:
        return _do_at(world, found.at, Command("take", goal.name))
    for treatment in TREATMENTS:
        if treatment in goal.treated - found.treated:
            return _do_at(world, treatment.appliance, Command(treatment.verb, goal.name))
    return _do_at(world, goal.at, Command("place", goal.name))


def _do_at(world: World, place: str, command: Command) -> Command:
    """`command`, or the step towards being able to give it at `place`."""
    if world.here != place:
        return Command("go", place)
    return Command("open", place) if world.closed else command
