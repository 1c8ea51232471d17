"""The built-in teachers, whose actions the model imitates in a supervised warm-up."""

import random

from saltus.rollout.game import Game
from saltus.rollout.policy import Teacher


async def random_play(game: Game, seed: int) -> str:
    if not game.observation.choices:
        game.abort("error", 'warmup.teacher = "random" needs an environment whose observations have choices')
    return random.Random(seed).choice(game.observation.choices)


async def expert_play(game: Game, seed: int) -> str:
    if not game.host.has("expert"):
        game.abort("error", "an expert teacher needs an environment with an expert() method")
    return await game.ask(str, "expert")


TEACHERS: dict[str, Teacher] = {"random": random_play, "expert": expert_play}
