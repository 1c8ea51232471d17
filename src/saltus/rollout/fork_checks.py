"""Checking, before training, that an environment's episodes can be forked."""

from collections.abc import Callable, Sequence
from random import Random

from saltus.aio import run_sync
from saltus.envs import Environment
from saltus.envs.mix import Mix, unlabelled
from saltus.errors import SaltusError
from saltus.records import Task
from saltus.rollout.attempts import Attempt, Fork, branch
from saltus.rollout.episodes import play_one
from saltus.rollout.game import Game
from saltus.rollout.settings import RolloutSettings

PROBE_TURNS = 4


def check_forks(
    make_env: Callable[[], Environment], tasks: Sequence[Task], settings: RolloutSettings, copies: bool
) -> None:
    """Replay a short random walk in each member of a mix, unless it has `fork()` and `copies` is set."""
    probes = {unlabelled(task)[0] if isinstance(make_env, Mix) else "": task for task in reversed(tasks)}

    async def random_agent(game: Game) -> None:
        if copies and game.host.has("fork"):
            return
        if getattr(game.host.env, "side_effects", False):
            raise SaltusError("it says side_effects = True")
        while not game.done and len(game.steps) < PROBE_TURNS:
            await game.step(Random(len(game.steps)).choice(game.observation.choices or ["look"]))

    try:
        for task in probes.values():
            walk = run_sync(play_one(Attempt(task, 0, "probe"), make_env, settings, random_agent))
            if walk.steps and not walk.broken:  # Training meets the same faults, and reports them.
                replay = branch(task, Fork(walk, len(walk.steps) - 1), 0)
                run_sync(play_one(replay, make_env, settings, random_agent))
    except SaltusError as error:
        requirement = "has fork() or can be replayed" if copies else "can be replayed"
        raise SaltusError(f"these branches need an environment that {requirement}, but {error}") from None
