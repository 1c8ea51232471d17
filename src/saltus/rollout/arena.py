"""A model playing many episodes at once."""

from collections import Counter
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, cast

from saltus.engine import Engine
from saltus.envs import Environment
from saltus.errors import SaltusError
from saltus.records import Episode
from saltus.rollout.attempts import Attempt
from saltus.rollout.chat import chat
from saltus.rollout.episodes import play_all, play_one
from saltus.rollout.frozen import FrozenPolicy
from saltus.rollout.game import Game
from saltus.rollout.gates import Gates
from saltus.rollout.policy import Policy, Teacher
from saltus.rollout.settings import RolloutSettings
from saltus.rollout.speakers import Answer, Speaker

Agent = Callable[[Game, Policy], Awaitable[None]]


@dataclass(frozen=True)
class Arena:
    """Runs rollouts: an agent plays an environment with a model, under the `settings`."""

    model: Engine | Speaker
    """An engine, whose tokens can be trained on; or a model that only chats, such as an endpoint."""
    make_env: Callable[[], Environment]
    agent: Agent = chat
    settings: RolloutSettings = field(default_factory=RolloutSettings)
    teacher: Teacher | None = None
    on_progress: Callable[[int, int], None] = lambda done, total: None
    gates: Gates | None = None
    """For batches that are played at the same time to share."""
    spent: Counter[str] = field(default_factory=Counter)
    """The `environment_steps` of all that it has played, those of replays included."""
    goes_on: bool = False
    """As for `Engine.run`."""

    @property
    def engine(self) -> Engine:
        if isinstance(self.model, Speaker):
            raise SaltusError("this needs a model's own weights, and the recipe's model only chats")
        return self.model

    @property
    def has_engine(self) -> bool:
        return not isinstance(self.model, Speaker)

    def play(self, attempts: Sequence[Attempt]) -> list[Episode]:
        """An episode for each attempt, in order. A failure costs its episode, unless all fail."""
        if isinstance(self.model, Speaker):
            return self.model.run(self.playing(attempts))
        return self.model.run(self.playing(attempts), self.goes_on)

    async def playing(self, attempts: Sequence[Attempt]) -> list[Episode]:
        gates = self.gates or Gates(self.settings)
        play = partial(self._play, gates=gates)
        if isinstance(self.model, Speaker):
            play = partial(self._chat, gates=gates, model=self.model, answers={})
        return await play_all(attempts, play, gates.capacity, self.on_progress)

    async def _play(self, attempt: Attempt, gates: Gates) -> Episode:
        def player(game: Game) -> Awaitable[None]:
            return self.agent(game, Policy(engine, game, self.settings, stream, self.teacher))

        engine = self.engine
        with engine.stream() as stream:
            episode = await play_one(attempt, self.make_env, self.settings, player, gates)
        self.spent["environment_steps"] += max(0, len(episode.steps) - attempt.steps_restored)
        return replace(episode, tokenizer=engine.template.digest)

    async def _chat(
        self, attempt: Attempt, gates: Gates, model: Speaker, answers: dict[int, Answer]
    ) -> Episode:
        def player(game: Game) -> Awaitable[None]:
            return self.agent(game, cast(Policy, FrozenPolicy(model, game, self.settings, answers)))

        return await play_one(attempt, self.make_env, self.settings, player, gates)


def adjusted(arena: Arena, **settings: Any) -> Arena:
    """The arena, with some of its `settings` changed."""
    return replace(arena, settings=arena.settings.model_copy(update=settings))


async def play_as(
    player: Callable[[Game], Awaitable[None]], attempts: Sequence[Attempt], arena: Arena
) -> list[Episode]:
    """Play in the arena's environment and under its limits, with `player` in place of its agent and model."""
    play = partial(play_one, make_env=arena.make_env, settings=arena.settings, player=player)
    return await play_all(attempts, play, arena.settings.concurrency, arena.on_progress)
