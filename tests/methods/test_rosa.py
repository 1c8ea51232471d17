"""ROSA takes a gradient step after each rejected reply, and drops it at the end."""

import math
from functools import partial

import pytest
import torch
from support.games import calls_of, dictate, play
from support.models import make_engine
from support.runs import refusal
from support.shipped import shipped

from saltus import SaltusError, Task
from saltus.envs import Observation, Outcome
from saltus.methods.rosa.agent import relative_change
from saltus.train import evaluate, train


class Picky:
    """It asks the same thing until it is given the colour that it wants."""

    COLOURS = ("red", "green", "blue", "black")

    def __init__(self, feedback: float | None = None):
        self.signals = {} if feedback is None else {"feedback": feedback}

    def tasks(self, split):
        return [Task(f"{split} {number}") for number in range(200)]

    def reset(self, task, seed):
        self.wanted = self.COLOURS[int(task.id.split()[-1]) % 4] if " " in task.id else None
        return Observation("Pick one.", self.COLOURS)

    def step(self, action):
        right = action == self.wanted
        return Outcome(Observation("Pick one.", self.COLOURS), float(right), right, signals=self.signals)


def test_the_target():
    assert relative_change(math.log(0.5), -1, 1) == pytest.approx(2 / (1 + math.e) - 1)
    assert relative_change(-1e4, -1, 1) == pytest.approx(1 / math.e - 1)
    assert relative_change(0, -1, 1) == pytest.approx(0) and relative_change(-1e4, 1e6, 1) < math.inf


@pytest.mark.parametrize("feedback", [None, 2.0])
@pytest.mark.parametrize("settings", [{"lora_rank": 2, "top_layers": 1}, {"deterministic": True}])
def test_a_small_step_moves_the_reply_as_asked_and_is_dropped(feedback, settings, monkeypatch):
    dictate(monkeypatch, engine := make_engine(**settings), *["blue"] * 6)
    before = [weight.detach().clone() for weight in engine.parameters.values()]
    changes = {"agent": {"history": 0, "beta": 2, "scale": 0.01, "use_choices": False}}
    agent, options = shipped("rosa", changes).agent, {"max_turns": 2}
    episodes = play(engine, partial(Picky, feedback), 2, agent, **options)
    for episode in episodes:
        first, second = calls_of(episode)
        assert (first.reply, first.adapter, second.adapter) == (second.reply, None, "conversation")
        asked = 0.01 * relative_change(sum(first.logprobs), feedback or -1, 2)
        assert sum(second.logprobs) - sum(first.logprobs) == pytest.approx(asked, rel=0.05)
    assert all(map(torch.equal, before, engine.parameters.values()))
    [later] = play(engine, Picky, 1, agent, **options)
    assert calls_of(later)[0].logprobs == pytest.approx(calls_of(episodes[0])[0].logprobs, abs=1e-5)


@pytest.mark.integration
def test_it_takes_fewer_turns_and_cannot_train(tmp_path, capsys):
    changes = {"model.name": "tiny", "env.name": Picky, "rollout.max_turns": 12, "agent.scale": 3}
    with_rosa = train("rosa", changes | {"warmup.updates": 0, "eval.tasks": 80}, out=tmp_path / "run").after
    assert with_rosa.steps < 0.8 * evaluate(tmp_path / "run", {"agent.name": "chat"}).steps
    assert "cannot train" in refusal(capsys, "train", "rosa2", "--set", "train.updates=1")


def test_a_role_with_weights_of_its_own_is_refused(tmp_path):
    changes = {"model.name": "tiny", "env.name": Picky, "warmup.updates": 0, "eval.tasks": 8}
    with pytest.raises(SaltusError, match="leave out its adapter 'own'"):
        train("rosa", changes | {"rollout.roles.policy.adapter": "own"}, out=tmp_path)
