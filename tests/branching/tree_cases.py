"""Episodes and trees that are written out by hand."""

from dataclasses import replace
from random import Random

from saltus import Call, Episode, Step, Task
from saltus.records import Parent
from saltus.rollout import Attempt
from saltus.rollout.tree import Tree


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


def grown(name, parent, at, steps, reward=0.0, token=0, **fields):
    """A branch, with `steps` of its own after copies of the parent's first."""
    own = root(name, steps, reward, parent=Parent(parent.id, "fork", at, 0, token), **fields)
    copies = (
        replace(step, calls=tuple(replace(c, origins="c" * len(c.reply)) for c in step.calls))
        for step in parent.steps[:at]
    )
    return replace(own, steps=(*copies, *own.steps))


class Draws(Random):
    """Always the same number."""

    def random(self):
        return self.number


def follow(rule, fresh, budget, roots=None, outcome=None, luck=0.5, keys=(), **settings):
    """The tree, and each round's plans: (parent's number, step, call, token), or None for a fresh episode.

    A branch is as long as its parent and ends alike, unless `outcome(fork)` gives its own steps and reward.
    """
    draw, rounds, waiting, numbers = Draws(), [], list(fresh), {}
    draw.number = luck
    first = Attempt(Task("t"), 0, "first")
    # With a vocabulary of e, entropies are not rescaled.
    tree = Tree(first, budget, roots or len(fresh), 2.718281828459045, lambda ids: "x" * ids[0], draw, keys)
    for plans in rule(tree, **settings):
        played = []
        for plan in plans:
            numbers[plan.id] = len(numbers)
            if fork := plan.fork:
                alike = len(fork.parent.steps) - fork.step, fork.parent.reward
                own = outcome(fork) if outcome else alike
                played.append(grown(plan.id, fork.parent, fork.step, *own, token=fork.token))
            else:
                played.append(replace(waiting.pop(0), id=plan.id))
        rounds.append([plan.fork and (numbers[plan.fork.parent.id], *plan.fork.place) for plan in plans])
        tree.grow(played)
        assert tree.room >= 0
    return tree, rounds
