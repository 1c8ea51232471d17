"""OMAR's player: one model on every side in training, and a fixed opponent in evaluation."""

from collections.abc import Sequence
from typing import Any

from pydantic import NonNegativeInt

from saltus import parts
from saltus.declarations import declare
from saltus.engine.chat.tool_syntax import Message
from saltus.errors import SaltusError
from saltus.rollout.chat import History, chat
from saltus.rollout.game import Game
from saltus.rollout.policy import Policy, Teacher, with_chat
from saltus.rollout.replies import Reply, read_reply
from saltus.rollout.teachers import expert_play
from saltus.seeds import derive


async def _random_move(env: Game, seed: int) -> str:
    choices = env.observation.choices
    if not choices:
        raise SaltusError('agent.opponent = "random" needs a game that lists its moves; name a function')
    return choices[seed % len(choices)]


def _opponent(name: str) -> Teacher:
    return parts.load(name, {"random": _random_move, "expert": expert_play}, "opponent")


@declare(check=lambda recipe: _opponent(recipe.agent["opponent"]))
async def self_play(
    env: Game,
    model: Policy,
    opponent: str = "random",
    history: History = "full",
    reasoning_tokens: NonNegativeInt = 0,
) -> None:
    """The chat agent, on every side. On held-out tasks, `opponent` moves for the other side.

    That is `random`, `expert`, or `./file.py:function`, an `async` function of (env, seed).
    """

    async def chat_or_opponent(messages: Sequence[Message], **options: Any) -> Reply:
        if not env.observation.actor:
            return await model.chat(messages, **options)
        move = await _opponent(opponent)(env, derive(env.attempt.sampling_seed, "opponent", len(env.steps)))
        return read_reply(move, options.get("tools"), len(messages), False, chosen=move)

    player = with_chat(model, chat_or_opponent) if env.attempt.group is None else model
    # A reply that is cut off is still sent: a forfeit rewards nobody, so the losing side would ramble.
    await chat(env, player, history=history, reasoning_tokens=reasoning_tokens, cut_off="send")
