"""The default agent."""

from collections import defaultdict
from itertools import chain, takewhile
from typing import Literal

from pydantic import NonNegativeInt

from saltus.engine.tool_syntax import Message
from saltus.envs.log import Recorded
from saltus.records import joined
from saltus.rollout.game import Game
from saltus.rollout.policy import Policy
from saltus.rollout.recorded import as_recorded
from saltus.rollout.replies import answering
from saltus.toolcalls import write_results

History = Literal["full"] | NonNegativeInt
CutOff = Literal["end", "send"]


async def chat(
    env: Game,
    model: Policy,
    history: History = "full",
    use_choices: bool = True,
    reasoning_tokens: NonNegativeInt = 0,
    cut_off: CutOff = "end",
    system: str | None = None,
) -> None:
    """Show each observation as a user's message, and play the reply.

    `history` is how many earlier turns the model sees. `cut_off` says whether a reply that ran out of
    tokens ends the episode, or is sent as it is. `system` replaces the environment's instructions.
    """
    instructions = env.instructions if system is None else system
    opening: list[Message] = [{"role": "system", "content": instructions}] if instructions else []
    # Each side has a history of its own. A turn is what was seen, and the reply.
    sides: dict[str | None, list[list[Message]]] = defaultdict(list)
    while not env.done:
        seen = env.observation
        turns = sides[seen.actor]
        last = turns[-1] if turns else []
        turns.append(as_recorded(last, seen) if isinstance(seen, Recorded) else answering(last, seen.content))
        first, *later = turns if history == "full" else turns[-history - 1 :]
        reply = await model.chat(
            list(chain(opening, without_results(first), *later)),
            choices=seen.choices if use_choices else None,
            tools=seen.tools,
            reasoning_tokens=reasoning_tokens,
        )
        turns[-1].append(reply.message)
        if reply.cut_off and cut_off == "end":
            env.forfeit(reply.action, "reply_length")
        else:
            await env.step(reply.action)


def without_results(turn: list[Message]) -> list[Message]:
    """A window may open on results whose calls it has dropped, which templates and endpoints refuse."""
    opening = list(takewhile(lambda message: message["role"] != "assistant", turn))
    if not (results := [message["content"] for message in opening if message["role"] == "tool"]):
        return turn
    said = [message["content"] for message in opening if message["role"] != "tool"]
    return [{"role": "user", "content": joined([write_results(results), *said])}, *turn[len(opening) :]]
