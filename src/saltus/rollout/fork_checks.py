"""Finding out, before training, whether an environment's episodes can be branched."""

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

TURNS = 4


def check_forks(
    make_env: Callable[[], Environment], tasks: Sequence[Task], settings: RolloutSettings, copies: bool
) -> None:
    """Unless it can `fork()` and `copies` allows that, a short walk must go the same way twice."""
    firsts = {unlabelled(task)[0] if isinstance(make_env, Mix) else "": task for task in reversed(tasks)}

    async def wander(game: Game) -> None:
        if copies and game.host.has("fork"):
            return
        if getattr(game.host.env, "side_effects", False):
            raise SaltusError("it says side_effects = True")
        while not game.done and len(game.steps) < TURNS:
            await game.step(Random(len(game.steps)).choice(game.observation.choices or ["look"]))

    try:
        for task in firsts.values():
            walk = run_sync(play_one(Attempt(task, 0, "probe"), make_env, settings, wander))
            if walk.steps and not walk.broken:  # Training meets the same faults, and reports them.
                again = branch(task, Fork(walk, len(walk.steps) - 1), 0)
                run_sync(play_one(again, make_env, settings, wander))
    except SaltusError as error:
        ways = "has fork() or can be replayed" if copies else "can be replayed"
        raise SaltusError(f"these branches need an environment that {ways}, but {error}") from None
