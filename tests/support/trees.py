"""Episodes and trees that are written out by hand."""

from dataclasses import replace
from functools import partial
from random import Random

import pytest
import torch

from saltus import Call, Episode, Step, Task
from saltus.credit import estimator
from saltus.objectives import Tokens
from saltus.recipe.kinds import BoundForks
from saltus.records import Parent
from saltus.rollout import Attempt
from saltus.rollout.tree import Tree
from support.shipped import shipped


def turn(*entropies, surprise=1.0, state=None, action="go", reward=0.0, **fields):
    """A step with a token for each entropy. The token 0 is a space."""
    count, reply = len(entropies), fields.pop("reply", None)
    signals = {"entropy": entropies, "top_entropy": entropies}
    call = Call((1,), reply or (2,) * count, "s" * count, (-surprise,) * count, signals=signals)
    return Step("", action, reward, state, calls=(call,), **fields)


def root(name, steps, reward=0.0, **fields):
    steps = [turn(0.0)] * steps if isinstance(steps, int) else steps
    steps = (*steps[:-1], replace(steps[-1], reward=float(reward)))
    return Episode("t", steps, id=name, seed=0, success=reward > 0, **fields)


def grown(name, parent, step_index, steps, reward=0.0, token=0, **fields):
    """A branch, with new `steps` after copies of the parent's first."""
    suffix = root(name, steps, reward, parent=Parent(parent.id, "fork", step_index, 0, token), **fields)
    copies = (
        replace(step, calls=tuple(replace(c, origins="c" * len(c.reply)) for c in step.calls))
        for step in parent.steps[:step_index]
    )
    return replace(suffix, steps=(*copies, *suffix.steps))


class FixedRandom(Random):
    """An rng that always gives the same number."""

    def random(self):
        return self.number


def follow(rule, fresh, budget, roots=None, outcome=None, luck=0.5, keys=(), **settings):
    """The tree, and each round's plans: (parent's number, step, call, token), or None for a fresh episode.

    A branch is as long as its parent and ends alike, unless `outcome(fork)` gives its new steps and reward.
    """
    rng, rounds, waiting, numbers = FixedRandom(), [], list(fresh), {}
    rng.number = luck
    first = Attempt(Task("t"), 0, "first", measure=True)
    # With a vocabulary of e, entropies are not rescaled.
    tree = Tree(first, budget, roots or len(fresh), 2.718281828459045, lambda ids: "x" * ids[0], rng, keys)
    for plans in rule(tree, **settings):
        played = []
        for plan in plans:
            numbers[plan.id] = len(numbers)
            if fork := plan.fork:
                alike = len(fork.parent.steps) - fork.step, fork.parent.reward
                suffix = outcome(fork) if outcome else alike
                played.append(grown(plan.id, fork.parent, fork.step, *suffix, token=fork.token))
            else:
                played.append(replace(waiting.pop(0), id=plan.id))
        rounds.append([plan.fork and (numbers[plan.fork.parent.id], *plan.fork.place) for plan in plans])
        tree.grow(played)
        assert tree.room >= 0
    return tree, rounds


def rule_of(method):
    """The method's forking rule, with the settings that it ships with."""
    rule = BoundForks(shipped(method).source.settings["forks"])
    return partial(rule.part, **rule.settings)


def credit(group, method, **settings):
    changes = {f"credit.{key}": value for key, value in settings.items()}
    return shipped(method, changes).credit.estimator(group).credits


def assert_advantages(group, method, expected, **settings):
    """The method gives these advantages, and GRPO does not."""
    actual = [episode.advantages.tolist() for episode in credit(group, method, **settings)]
    assert actual == [pytest.approx(row, abs=1e-4) for row in expected]
    plain = [episode.advantages.tolist() for episode in estimator("grpo")(group).credits]
    assert actual != [pytest.approx(row, abs=1e-3) for row in plain]


def gradient(method, log_ratios, advantages, entropies=None, episodes=None):
    """The gradient of the method's only loss term, for each token's log-probability."""
    logprobs = torch.tensor(log_ratios, requires_grad=True)
    zeros, episodes = torch.zeros(len(log_ratios)), torch.tensor(episodes or [0] * len(log_ratios))
    entropies = torch.tensor(entropies) if entropies else zeros
    tokens = Tokens(logprobs, zeros, torch.tensor(advantages), episodes, entropies, zeros, episodes=episodes)
    [term] = shipped(method).objective.terms
    term(tokens).sum().backward()
    return logprobs.grad.tolist()
