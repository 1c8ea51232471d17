"""The forking rule of the method `arpo`."""

import itertools
import math
from collections.abc import Callable

from pydantic import PositiveInt

from saltus.declarations import declare
from saltus.engine.uncertainty import TOP_ENTROPY
from saltus.records import Episode, Step
from saltus.rollout.attempts import Attempt
from saltus.rollout.played import is_sound
from saltus.rollout.tree import Plans, Tree


def _opening_entropy(tree: Tree, step: Step, tokens: int) -> float:
    found = [value for call in step.calls for value in call.signals.get(TOP_ENTROPY, ())]
    return sum(found[:tokens]) / math.log(tree.vocabulary)


def _as_they_go(
    tree: Tree, roots: int, tries: int, tokens: int, chance: Callable[[float, int], float]
) -> Plans:
    """Episodes advance together, a turn a round. After each turn, one that goes on may be forked.

    `chance` gets the rise in entropy since the first turn, and how many rounds in a row have forked.
    It looks only backwards, so it does not matter that each episode has already been played to its end.
    """
    yield tree.fresh(roots)
    going: list[tuple[Episode, int]] = [(episode, 0) for episode in tree.latest]  # With its first round.
    streak = 0
    for now in itertools.count(1):
        going = [(e, began) for e, began in going if is_sound(e) and len(e.steps) > now - began]
        plans, starts = list[Attempt](), list[int]()
        for episode, began in going:
            first, latest = (_opening_entropy(tree, episode.steps[t], tokens) for t in (0, now - began - 1))
            for _ in range(tries):
                if len(plans) < tree.room and tree.draw.random() < chance(latest - first, streak):
                    plans.append(tree.fork(episode, now - began))
                    starts.append(began)
        streak = streak + 1 if plans else 0
        if not tree.room:
            return
        if not going:
            plans, starts = tree.fresh(1), [now]
        if plans:
            yield plans
            going += zip(tree.latest, starts, strict=True)


@declare(needs=["sampler_entropy"])
def entropy_rise(
    tree: Tree, alpha: float = 0.5, beta: float = 0.2, tries: PositiveInt = 1, tokens: PositiveInt = 20
) -> Plans:
    """ARPO: fork after a turn with the chance alpha + beta * (its entropy - the first turn's)."""
    yield from _as_they_go(tree, tree.roots, tries, tokens, lambda rise, streak: alpha + beta * rise)
