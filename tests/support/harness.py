"""Does a recipe learn? It must beat its own twin, trained on shuffled rewards from the same warm-up."""

import random
from contextlib import contextmanager
from dataclasses import replace
from unittest.mock import patch

import pytest

from saltus.credit import Estimator
from saltus.rollout import Game
from saltus.train import train
from saltus.train.loop import Run

estimate = Estimator.__call__


def estimate_shuffled(estimator, episodes, context=None):
    """Rewards, successes and signals are dealt out again, so that they say nothing of what was done."""
    if estimator.name == "uniform":  # The warm-up's.
        return estimate(estimator, episodes, context)
    draw, dealt = random.Random(context and context.progress), []
    for episode, other in zip(episodes, draw.sample(episodes, len(episodes)), strict=True):
        rewards = [0.0] * (len(episode.steps) - 1) + [other.reward]
        steps = (
            replace(step, reward=reward, signals=draw.choice(other.steps).signals)
            for step, reward in zip(episode.steps, rewards, strict=True)
        )
        dealt.append(replace(episode, steps=tuple(steps), success=other.success))
    return estimate(estimator, dealt, context)


@contextmanager
def scrambled():
    """After the warm-up, training's environments pay at random, and their experts move at random."""
    ask, run_stage, training = Game.ask, Run.run_stage, []

    async def ask_at_random(game, read, method, *arguments):
        answer, draw = (
            await ask(game, read, method, *arguments),
            random.Random(f"{game.attempt.id} {len(game.steps)}"),
        )
        if not training or game.attempt.group is None or method not in ("step", "expert"):
            return answer
        if method == "expert":
            return draw.choice(game.observation.choices)
        won = (answer.terminated or answer.truncated) and draw.random() < 0.4
        signals = {name: float(draw.random() < 0.5) for name in answer.signals}
        return replace(answer, reward=float(won), success=won, signals=signals)

    def note_stage(run, stage):
        training[:] = [stage] * (stage.name != "warmup")
        run_stage(run, stage)

    with patch.object(Game, "ask", ask_at_random), patch.object(Run, "run_stage", note_stage):
        yield


def shuffled():
    return patch.object(Estimator, "__call__", estimate_shuffled)


def in_tiers(names):
    """CI has one case for each kind: group credit, a critic, preferences, branching and roles."""
    in_ci = ("gigpo", "ppo", "dpo", "arpo", "m_grpo")
    return [
        pytest.param(name, marks=pytest.mark.integration if name in in_ci else pytest.mark.slow)
        for name in names
    ]


def assert_learns(recipe, changes, folder, margin=0.25, control=shuffled):
    quick = {"eval.every": 0, "output.max_episodes": 0, "output.checkpoint_every": 1000}
    changes = {"model.name": "tiny", "deterministic": True, **quick, **changes}
    real = train(recipe, changes, out=folder / "real")
    with control():
        twin = train(recipe, changes, out=folder / "control")
    assert (real.before, real.warmup) == (twin.before, twin.warmup)
    to_beat = max(twin.after.success, (real.warmup or real.before).success)
    assert real.after.success >= to_beat + margin, (real.after.success, to_beat)
    return real
