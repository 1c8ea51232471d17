"""Saltus's agents and episode loop, with somebody else's model behind them."""

import datetime
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Protocol, cast

from saltus.engine import Engine
from saltus.engine.generation import Request
from saltus.engine.template import Template
from saltus.envs import Environment
from saltus.records import Call, Episode
from saltus.rollout import Attempt, Game, Policy, RolloutSettings
from saltus.rollout.arena import Agent
from saltus.rollout.episodes import play_one
from saltus.rollout.failures import with_blame, with_retries


class Model(Protocol):
    """As much of an `Engine` as a `Policy` uses."""

    template: Template
    context_length: int

    async def sample(self, request: Request) -> Call: ...


@dataclass(frozen=True)
class Player:
    make_env: Callable[[], Environment]
    agent: Agent
    settings: RolloutSettings

    async def play(self, attempt: Attempt, model: Model, stream: int = 0) -> Episode:
        async def act(game: Game) -> None:
            await self.agent(game, Policy(cast(Engine, model), game, self.settings, stream, teacher=None))

        play = partial(play_one, make_env=self.make_env, settings=self.settings, player=act)
        [episode] = await with_blame(play, [attempt], [await with_retries(play, attempt)])
        return replace(episode, tokenizer=model.template.digest)


def template_of(tokenizer: Any, end_tokens: Sequence[int], options: Mapping[str, Any]) -> Template:
    # A processor for images and text keeps the tokenizer inside.
    return Template(getattr(tokenizer, "tokenizer", tokenizer), end_tokens, datetime.date.today(), options)
