"""Any agent, played by a speaker in place of the model that trains."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from saltus.endpoint import TooLong, Unavailable
from saltus.engine.tool_syntax import Message, Tools
from saltus.errors import SaltusError
from saltus.rollout.game import Game
from saltus.rollout.replies import Reply, read_reply
from saltus.rollout.settings import RolloutSettings
from saltus.rollout.speakers import Answer, Ask, Speaker
from saltus.seeds import wide


class FrozenPolicy:
    """Has `Policy`'s `chat`. Whatever is said besides the action is kept as the step's `thought`."""

    def __init__(
        self, speaker: Speaker, game: Game, settings: RolloutSettings, answers: dict[int, Answer]
    ) -> None:
        """`answers` are the batch's so far. An episode that is played again gets the replies that it had."""
        self._speaker, self._game, self._settings, self._answers = speaker, game, settings, answers
        self._seeds = game.attempt.call_seeds()

    async def chat(
        self,
        messages: Sequence[Message],
        *,
        choices: Sequence[str] | None = None,
        tools: Tools | None = None,
        reasoning_tokens: int = 0,
        max_tokens: int | None = None,
        stop: Sequence[str] = (),
        schema: Mapping[str, Any] | None = None,
        role: str = "policy",
    ) -> Reply:
        game, settings = self._game, self._settings
        game.note_request(messages)
        if recorded := game.recorded:
            return read_reply(recorded.action, tools, len(messages), False, chosen=recorded.action)
        most, seed = max_tokens or settings.reply_tokens, next(self._seeds)
        stops = [stop] if isinstance(stop, str) else stop
        ask = Ask(messages, most, settings.temperature, seed, choices, tools, stops, reasoning_tokens, schema)
        key, ask = wide(ask), replace(ask, context_tokens=settings.context_tokens)
        try:
            answer = self._answers[key] = self._answers.get(key) or await self._speaker.answer(ask)
        except TooLong:
            game.abort(game.ending or "context_length")
        except Unavailable as outage:
            game.abort("error", str(outage))
        reply = read_reply(answer.text, tools, len(messages), answer.cut_off)
        said = f"{role}: {reply.text}" if role != "policy" else reply.content if reply.tool_calls else ""
        game.thought = "\n".join(filter(None, [game.thought, answer.reasoning or reply.reasoning, said]))
        for name, count in {"calls": 1, "tokens": answer.reply_tokens}.items():
            game.signals[name] = game.signals.get(name, 0) + count
        game.unplayed = reply.action
        return reply

    async def shift(self, change: Callable[[float], float]) -> None:
        raise SaltusError("this agent changes its weights as it plays, and here they are frozen; use chat")
