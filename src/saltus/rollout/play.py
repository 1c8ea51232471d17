"""A model playing many episodes at once."""

from collections import Counter
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial

from saltus.engine import Engine
from saltus.envs import Environment
from saltus.records import Episode
from saltus.rollout.attempts import Attempt
from saltus.rollout.chat import chat
from saltus.rollout.episodes import play_all, play_one
from saltus.rollout.game import Game
from saltus.rollout.gates import Gates
from saltus.rollout.policy import Policy, Teacher
from saltus.rollout.settings import RolloutSettings

Agent = Callable[[Game, Policy], Awaitable[None]]


@dataclass(frozen=True)
class Arena:
    """Who plays what, under which limits."""

    engine: Engine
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

    def play(self, attempts: Sequence[Attempt]) -> list[Episode]:
        """An episode for each attempt, in order. A failure costs its episode, unless all fail."""
        return self.engine.run(self.playing(attempts), self.goes_on)

    async def playing(self, attempts: Sequence[Attempt]) -> list[Episode]:
        gates = self.gates or Gates(self.settings)
        return await play_all(attempts, partial(self._play, gates=gates), gates.capacity, self.on_progress)

    async def _play(self, attempt: Attempt, gates: Gates) -> Episode:
        def player(game: Game) -> Awaitable[None]:
            return self.agent(game, Policy(self.engine, game, self.settings, stream, self.teacher))

        with self.engine.stream() as stream:
            episode = await play_one(attempt, self.make_env, self.settings, player, gates)
        self.spent["environment_steps"] += max(0, len(episode.steps) - attempt.steps_restored)
        return replace(episode, tokenizer=self.engine.template.digest)
