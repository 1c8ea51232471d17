"""OMAR's player: one model on every side in training, and a fixed opponent in evaluation."""

from collections.abc import Sequence
from typing import Any

from pydantic import NonNegativeInt

from saltus import parts
from saltus.declarations import declare
from saltus.engine.tool_syntax import Message
from saltus.errors import SaltusError
from saltus.rollout.chat import History, chat
from saltus.rollout.game import Game
from saltus.rollout.policy import Policy, Teacher, with_chat
from saltus.rollout.replies import Reply, read_reply
from saltus.rollout.teachers import expert_play
from saltus.seeds import derive


async def _at_random(env: Game, seed: int) -> str:
    if not (choices := env.observation.choices):
        raise SaltusError('agent.opponent = "random" needs a game that lists its moves; name a function')
    return choices[seed % len(choices)]


def _opponent(name: str) -> Teacher:
    return parts.load(name, {"random": _at_random, "expert": expert_play}, "opponent")


@declare(check=lambda recipe: _opponent(recipe.agent["opponent"]))
async def self_play(
    env: Game,
    model: Policy,
    opponent: str = "random",
    history: History = "full",
    reasoning_tokens: NonNegativeInt = 0,
) -> None:
    """The chat agent. On held-out tasks, the other side is `opponent`: an `async` function (env, seed)."""

    async def against(messages: Sequence[Message], **options: Any) -> Reply:
        if not env.observation.actor:
            return await model.chat(messages, **options)
        move = await _opponent(opponent)(env, derive(env.attempt.own_seed, "opponent", len(env.steps)))
        return read_reply(move, options.get("tools"), len(messages), False, chosen=move)

    player = with_chat(model, against) if env.attempt.group is None else model
    # A forfeit pays nobody, so a side that is losing would learn to ramble.
    await chat(env, player, history=history, reasoning_tokens=reasoning_tokens, cut_off="send")
