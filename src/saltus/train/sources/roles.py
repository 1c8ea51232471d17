"""Sources for agents with several roles."""

import math
from dataclasses import replace
from typing import TYPE_CHECKING, Literal

from pydantic import PositiveFloat, PositiveInt

from saltus.errors import SaltusError
from saltus.parts import Part
from saltus.records import Episode
from saltus.rollout import Attempt
from saltus.rollout.attempts import Fork, branch
from saltus.rollout.policy import ALL_SIDES
from saltus.rollout.roles.consulting import CHANCE
from saltus.train.sources.rollouts import Memory, Source, Supplies

if TYPE_CHECKING:
    from saltus.train.settings import Recipe

Payoff = Literal["opposite", "shared", "by_seat"]


class FullTree(Source):
    """MAGRPO's: `rollout.group_size` actions at every node of the first `depth` turns."""

    forks = True
    replayable = False

    def __init__(self, supplies: Supplies, depth: PositiveInt = 2) -> None:
        super().__init__(supplies)
        self.depth = depth

    @staticmethod
    def check(recipe: "Recipe") -> None:
        if recipe.rollout.group_size < 2:
            raise SaltusError("the source full_tree compares a node's actions; raise rollout.group_size")

    def next_batch(self, update: int, memory: Memory) -> list[Episode]:
        arena, attempts = self.supplies.arena, self.attempts(update, memory)
        episodes = arena.play(attempts)
        for turn in range(1, self.depth):
            # An episode's own step is the first action at its node, so each needs one branch fewer.
            branches = [
                branch(attempt.task, Fork(episode, turn, earlier=attempt.fork), name)
                for attempt, episode in zip(attempts, episodes, strict=True)
                if len(episode.steps) > turn and not episode.broken
                for name in range(1, arena.settings.group_size)
            ]
            attempts += branches
            episodes += arena.play(branches)
        return episodes


class BothSides(Source):
    """OMAR's: a game of two sides gives an episode for each, with that side's moves and rewards."""

    replayable = False

    def __init__(self, supplies: Supplies, payoff: Payoff = "opposite") -> None:
        super().__init__(supplies)
        self.payoff = payoff

    def attempts(self, update: int, memory: Memory) -> list[Attempt]:
        return [
            replace(own, given={**own.given, ALL_SIDES: True}) for own in super().attempts(update, memory)
        ]

    def next_batch(self, update: int, memory: Memory) -> list[Episode]:
        games = super().next_batch(update, memory)
        if not any(step.actor for game in games for step in game.steps):
            raise SaltusError(
                'the source both_sides met no other side to play; for TextArena, set env.opponent = "self"'
            )
        return [side for game in games for side in sides_of(game, self.payoff)]


def sides_of(game: Episode, payoff: Payoff) -> list[Episode]:
    """What is paid during the other side's move goes to a side's last move, or failing that its first."""
    if game.broken or game.reward is None:
        return [game]  # Credit leaves it out, and says why.
    sides = []
    for actor in dict.fromkeys(step.actor for step in game.steps):
        paid = _paid(game, actor, payoff)
        own = [at for at, step in enumerate(game.steps) if step.actor == actor]
        spans = zip([0, *own[1:]], [*own[1:], len(paid)], strict=True)
        steps = tuple(
            replace(game.steps[at], reward=math.fsum(paid[start:end]), actor=None)
            for at, (start, end) in zip(own, spans, strict=True)
        )
        side = replace(game, steps=steps)
        if actor:
            side = replace(
                side,
                id=f"{game.id}/{actor}",
                group=f"{game.group}/{actor}",
                success=game.success if payoff == "shared" else math.fsum(paid) > game.reward,
                final_observation=None,
                final_state=None,
                metadata={**game.metadata, "side": actor},
            )
        sides.append(side)
    return sides


def _paid(game: Episode, actor: str | None, payoff: Payoff) -> list[float]:
    if not actor or payoff != "by_seat":
        sign = -1 if actor and payoff == "opposite" else 1
        return [sign * (step.reward or 0.0) for step in game.steps]
    seat = game.metadata.get("seat")
    name = f"reward_seat_{1 if seat == 0 else 0}"
    if seat not in (0, 1) or (game.ending == "finished" and name not in game.steps[-1].signals):
        raise SaltusError('source.payoff = "by_seat" needs the detail seat, and the signals reward_seat_N')
    return [step.signals.get(name, 0.0) for step in game.steps]


class FadingExpert(Source):
    """EAPO's: in the stage's n-th update, the expert answers with the chance min(1, `patience` / n)."""

    warms_up = True
    replayable = False

    def __init__(self, supplies: Supplies, patience: PositiveFloat = 5.0) -> None:
        super().__init__(supplies)
        self.patience = patience

    @staticmethod
    def check(recipe: "Recipe") -> None:
        if ":" not in (name := recipe.agent["name"]) and name != "consulting":
            raise SaltusError(f'the agent {name} never asks an expert; set agent.name = "consulting"')

    def attempts(self, update: int, memory: Memory) -> list[Attempt]:
        memory["updates"] = memory.get("updates", 0) + 1
        chance = min(1.0, self.patience / memory["updates"])
        return [replace(own, given={**own.given, CHANCE: chance}) for own in super().attempts(update, memory)]


BUILT_IN: dict[str, Part] = {"full_tree": FullTree, "both_sides": BothSides, "fading_expert": FadingExpert}
