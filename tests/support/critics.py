"""Critics beside the plain model, and episodes that carry their values."""

import copy

import pytest
import torch

from saltus import Call, Episode, Step
from saltus.recipe.kinds import CriticSettings
from saltus.recipe.schema import TrainSettings
from saltus.rollout import Arena, RolloutSettings
from saltus.signals import Means
from saltus.train import CriticContext
from support.games import Talk
from support.models import gradient, random_model, relative_error, twin
from support.registered import loaded

TRAIN = TrainSettings(learning_rate=0.01, max_grad_norm=1e9)


every_split = pytest.mark.parametrize(
    "split", [{}, {"batch_tokens": 8}, {"batch_tokens": 8, "share_prefixes": False}], ids=str
)


def make_critic(kind, policy, shared=None, **settings):
    context = CriticContext(policy, policy.model_settings, TRAIN, CriticSettings(**shared or {}), 1)
    return loaded("critic")[kind](context, **settings)


def means_of(policy, update=1):
    return Means(Arena(policy, Talk, settings=RolloutSettings(reply_tokens=2)), None, {}, update)


def episode_of(rewards, *calls, **fields):
    """A step for each call; None makes one without."""
    steps = (Step("", "", r, calls=(call,) if call else ()) for r, call in zip(rewards, calls, strict=True))
    return Episode("task", tuple(steps), **fields)


class Plain:
    """A copy of a critic as it is now, which computes one whole row for each value."""

    def __init__(self, engine, folder=None):
        self.model, self.head = twin(engine, random_model(), folder), copy.deepcopy(engine.network.value_head)
        named = dict([*self.model.named_parameters(), *self.head.named_parameters("value_head")])
        self.weights = [named[name] for name in engine.parameters]

    def __call__(self, ids):
        row = torch.tensor([ids], device=self.model.device)
        state = self.model(input_ids=row, output_hidden_states=True).hidden_states[-1][0, -1]
        return self.head.weight @ (4 * state / state.norm()) + self.head.bias


def watch(critic):
    """The gradient of each of its optimiser steps."""
    seen, weights = [], critic.engine.parameters.values()
    critic.learner.before_step = lambda: seen.append(torch.cat([w.grad.flatten() for w in weights]))
    return seen


def assert_loss(metrics, seen, loss, weights):
    assert metrics["loss"] == pytest.approx(loss.item(), rel=1e-4)
    assert relative_error(seen[-1], gradient(loss, weights)) < 2e-4


A, B, C = Call((5, 6), (7, 8), "ss"), Call((5, 6, 7, 8, 9), (10, 11, 12), "sfs"), Call((5, 6), (13, 14), "fs")


def valued(*turns):
    """An episode, from each turn's reward and the critic's values of its tokens."""
    calls = [Call((1,), (2,) * len(v), "s" * len(v), signals={"value": tuple(v)}) for _, v in turns]
    return episode_of([reward for reward, _ in turns], *calls)
