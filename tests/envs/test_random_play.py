"""The success of random play, as docs/reference/toy-tasks.md gives it."""

import random

import pytest

from saltus.envs.house import House
from saltus.envs.lake import Lake

EASY = {"kinds": ("place",), "places": 3, "closed": False}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("environment", "documented"),
    [(House(), 0.004), (House(**EASY), 0.21), (House(**EASY, max_steps=10), 0.09), (Lake(), 0.01)],
)
def test_random_play(environment, documented):
    rng, won = random.Random(0), []
    for task in environment.tasks("test")[:200] * 50:
        outcome = environment.step(rng.choice(environment.reset(task, 0).choices))
        while not (outcome.terminated or outcome.truncated):
            outcome = environment.step(rng.choice(outcome.observation.choices))
        won.append(outcome.success)
    assert sum(won) / len(won) == pytest.approx(documented, abs=min(0.01, documented / 3))
