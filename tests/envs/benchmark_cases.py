"""Playing an `[env]` table as a recipe would, and Pythons that have a stand-in and no Saltus."""

import venv

from saltus.aio import run_sync
from saltus.recipe.environments import BoundEnv
from saltus.rollout import Attempt, Game, RolloutSettings
from saltus.train.tasks import load_tasks


def opened(**table):
    """The environment's maker, and its tasks by split."""
    make = BoundEnv(table).build()
    return make, load_tasks(make, 120).splits


def played(make, task, *actions):
    async def play():
        game = Game(make, Attempt(task, 0, "0"), RolloutSettings())
        async with game.host:
            await game.start()
            for action in actions:
                await game.step(action)
        return game

    return run_sync(play())


def bare_python(folder, **modules):
    venv.create(folder, symlinks=True)
    for name, source in modules.items():
        (next(folder.glob("lib/*/site-packages")) / f"{name}.py").write_text(source)
    return str(folder / "bin/python")
