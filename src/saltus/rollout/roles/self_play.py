"""OMAR's player: one model on every side in training, and a fixed opponent in evaluation."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal, cast

from pydantic import NonNegativeInt

from saltus import parts
from saltus.engine.tool_syntax import Message
from saltus.errors import SaltusError
from saltus.rollout.chat import chat
from saltus.rollout.game import Game
from saltus.rollout.policy import Policy, Teacher
from saltus.rollout.replies import Reply, read_reply
from saltus.rollout.roles.cast import checked
from saltus.rollout.teachers import expert_play
from saltus.seeds import derive


async def _at_random(env: Game, seed: int) -> str:
    if not (choices := env.observation.choices):
        raise SaltusError('agent.opponent = "random" needs a game that lists its moves; name a function')
    return choices[seed % len(choices)]


def _opponent(name: str) -> Teacher:
    return parts.load(name, {"random": _at_random, "expert": expert_play}, "opponent")


@checked(lambda recipe: _opponent(recipe.agent["opponent"]))
async def self_play(
    env: Game,
    model: Policy,
    opponent: str = "random",
    history: Literal["full"] | NonNegativeInt = "full",
    reasoning_tokens: NonNegativeInt = 0,
) -> None:
    """The chat agent. On held-out tasks, the other side is `opponent`: an `async` function (env, seed)."""
    if env.attempt.group is None:
        model = cast(Policy, _Against(env, model, _opponent(opponent)))
    # A forfeit pays nobody, so a side that is losing would learn to ramble.
    await chat(env, model, history=history, reasoning_tokens=reasoning_tokens, cut_off="send")


@dataclass(frozen=True)
class _Against:
    env: Game
    model: Policy
    opponent: Teacher

    async def chat(self, messages: Sequence[Message], **options: Any) -> Reply:
        if not self.env.observation.actor:
            return await self.model.chat(messages, **options)
        move = await self.opponent(
            self.env, derive(self.env.attempt.own_seed, "opponent", len(self.env.steps))
        )
        return read_reply(move, options.get("tools"), len(messages), False, chosen=move)
