"""OMAR's source: self-play, with an episode for each side of a game."""

import logging
import math
from dataclasses import dataclass, replace
from typing import Literal

from saltus.declarations import declare
from saltus.errors import SaltusError
from saltus.records import Episode
from saltus.rollout import Attempt
from saltus.rollout.played import is_rewarded, reward_of, rewarded
from saltus.rollout.policy import ALL_SIDES
from saltus.train.sources.base import NO_REPLAY, Memory, Source

Payoff = Literal["opposite", "complement", "shared", "by_seat"]
SUSPICIOUS_DRAWS = 16
"""After so many draws and no loss, a reward of 0 is likelier to be meant as a loss."""


@declare(prevents=NO_REPLAY)
@dataclass
class BothSides(Source):
    """Splits each two-player game into an episode for each side, in separate groups.

    `payoff` is the other side's reward: the `opposite` of the player's, its `complement` (1 less it, where a
    loss is 0), the same if `shared`, or `by_seat` from the signals `reward_seat_N` that TextArena gives.
    """

    payoff: Payoff = "opposite"

    def attempts(self, update: int, memory: Memory) -> list[Attempt]:
        return [replace(a, given={**a.given, ALL_SIDES: True}) for a in super().attempts(update, memory)]

    def next_batch(self, update: int, memory: Memory) -> list[Episode]:
        games = super().next_batch(update, memory)
        if not any(step.actor for game in games for step in game.steps):
            raise SaltusError(
                "the source both_sides met no other side to play; the environment must set Observation.actor "
                'at that side\'s turns, as tictactoe and textarena do with env.opponent = "self"'
            )
        if self.payoff == "opposite":
            _warn_if_no_losses(
                [reward_of(game) for game in rewarded(games) if game.ending == "finished"], memory
            )
        return [side for game in games for side in sides_of(game, self.payoff)]


def _warn_if_no_losses(rewards: list[float], memory: Memory) -> None:
    memory["has_lost"] = memory.get("has_lost", False) or min(rewards, default=0) < 0
    before = memory.get("draws", 0)
    memory["draws"] = before + rewards.count(0)
    if before < SUSPICIOUS_DRAWS <= memory["draws"] and not memory["has_lost"]:
        logging.getLogger("saltus").warning(
            'no game has had a reward below 0, so by source.payoff = "opposite" the other side never wins; '
            'if a loss gives 0 and a win 1, set it to "complement"'
        )


def sides_of(game: Episode, payoff: Payoff) -> list[Episode]:
    """Split a game by side. A reward during the other side's move goes to this side's previous or first."""
    if not is_rewarded(game):
        return [game]  # Credit leaves it out, and says why.
    sides = []
    for actor in dict.fromkeys(step.actor for step in game.steps):
        rewards = _rewards_of(game, actor, payoff)
        turns = [i for i, step in enumerate(game.steps) if step.actor == actor]
        spans = zip([0, *turns[1:]], [*turns[1:], len(rewards)], strict=True)
        steps = tuple(
            replace(game.steps[i], reward=math.fsum(rewards[start:end]), actor=None)
            for i, (start, end) in zip(turns, spans, strict=True)
        )
        side = replace(game, steps=steps)
        if actor:
            side = replace(
                side,
                id=f"{game.id}/{actor}",
                group=f"{game.group}/{actor}",
                success=game.success if payoff == "shared" else math.fsum(rewards) > reward_of(game),
                final_observation=None,
                final_state=None,
                metadata={**game.metadata, "side": actor},
            )
        sides.append(side)
    return sides


def _rewards_of(game: Episode, actor: str | None, payoff: Payoff) -> list[float]:
    rewards = [step.reward or 0.0 for step in game.steps]
    if not actor or payoff == "shared":
        return rewards
    if payoff != "by_seat":
        stake = float(payoff == "complement" and game.ending == "finished")
        return [*(-reward for reward in rewards[:-1]), stake - rewards[-1]]
    seat = game.metadata.get("seat")
    name = f"reward_seat_{1 if seat == 0 else 0}"
    if seat not in (0, 1) or (game.ending == "finished" and name not in game.steps[-1].signals):
        raise SaltusError('source.payoff = "by_seat" needs the detail seat, and the signals reward_seat_N')
    return [step.signals.get(name, 0.0) for step in game.steps]
