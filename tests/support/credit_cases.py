"""Short ways to write episodes, and to compare their advantages with numbers worked by hand."""

import random
from statistics import mean, stdev

import pytest

from saltus import Call, Episode, Step
from saltus.credit import Estimator, estimator

HALF = 0.5**0.5  # The z-score of the larger of two values, with the sample deviation.


def walk(path, reward, task="t", **fields):
    """`walk("S a X b Y", 1)`: observations and actions in turn. One reward is paid on the last step."""
    words = path.split()
    count = len(words) // 2
    rewards = reward if isinstance(reward, list) else [0.0] * (count - 1) + [reward]
    steps = tuple(Step(words[2 * t], words[2 * t + 1], rewards[t]) for t in range(count))
    return Episode(task, steps, words[-1] if len(words) % 2 else None, **fields)


def scored(rewards, task="t", tokens=None, **signals):
    """An episode with these rewards; `tokens` and each signal have an entry for each step."""
    steps = (
        Step(
            f"turn {t}",
            "go",
            reward,
            signals={name.replace("__", "."): values[t] for name, values in signals.items()},
            calls=(Call((1,), (2,) * (tokens[t] if tokens else 1), "s" * (tokens[t] if tokens else 1)),),
        )
        for t, reward in enumerate(rewards)
    )
    return Episode(task, tuple(steps))


def wander(seed, tasks=3, size=6):
    """Groups of random walks among so few states that many steps match."""
    rng = random.Random(seed)
    paths = (
        (task, "S " + " ".join(f"{rng.choice('ab')} {rng.choice('XY')}" for _ in range(rng.randint(1, 6))))
        for task in range(tasks)
        for _ in range(size)
    )
    return [walk(path, rng.uniform(-1, 2), f"t{task}") for task, path in paths]


def credits_of(episodes, method, **settings):
    """`method` is a name, a function, or an estimator that is ready, such as a recipe's."""
    return (method if isinstance(method, Estimator) else estimator(method, **settings))(episodes).credits


def advantages(episodes, method, **settings):
    credits = credits_of(episodes, method, **settings)
    return [credit and credit.advantages.tolist() for credit in credits]


def flat(nested):
    return [value for values in nested for value in values]


def z(values):
    return [(value - mean(values)) / stdev(values) for value in values]


def near(values):
    return pytest.approx(values, abs=1e-4)


def close(*episodes):
    """The values of each episode's steps, to compare with a flat list."""
    return pytest.approx(flat(episodes), abs=2e-4)
