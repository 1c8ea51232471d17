"""Does a recipe learn? It must beat its own twin, trained on shuffled rewards from the same warm-up."""

import random
from dataclasses import replace
from unittest.mock import patch

from saltus.credit import Estimator
from saltus.train import train

estimate = Estimator.__call__


def estimate_shuffled(estimator, episodes, context=None):
    """Rewards, successes and signals are dealt out again, so that they say nothing of what was done."""
    draw, shuffled = random.Random(context and context.progress), []
    for episode, other in zip(episodes, draw.sample(episodes, len(episodes)), strict=True):
        rewards = [0.0] * (len(episode.steps) - 1) + [other.reward]
        steps = (
            replace(step, reward=reward, signals=draw.choice(other.steps).signals)
            for step, reward in zip(episode.steps, rewards, strict=True)
        )
        shuffled.append(replace(episode, steps=tuple(steps), success=other.success))
    return estimate(estimator, shuffled, context)


def assert_learns(recipe, changes, folder, margin=0.25):
    quick = {"eval.every": 0, "output.max_episodes": 0, "output.checkpoint_every": 1000}
    changes = {"model.name": "tiny", "deterministic": True, **quick, **changes}
    real = train(recipe, changes, out=folder / "real")
    with patch.object(Estimator, "__call__", estimate_shuffled):
        control = train(recipe, changes, out=folder / "control")
    assert (real.before, real.warmup) == (control.before, control.warmup)
    to_beat = max(control.after.success, (real.warmup or real.before).success)
    assert real.after.success >= to_beat + margin, (real.after.success, to_beat)
    return real
