"""ARPO's forking rule: branch after the turns whose entropy has risen."""

import itertools
import math
from collections.abc import Callable

from pydantic import PositiveInt

from saltus.declarations import declare
from saltus.engine.uncertainty import TOP_ENTROPY
from saltus.records import Episode, Step
from saltus.rollout.attempts import Attempt
from saltus.rollout.played import is_rewarded
from saltus.rollout.tree import Plans, Tree


@declare(needs=["sampler_entropy"])
def entropy_rise(
    tree: Tree, alpha: float = 0.5, beta: float = 0.2, tries: PositiveInt = 1, tokens: PositiveInt = 20
) -> Plans:
    """ARPO: after a turn, fork `tries` times with probability alpha + beta * (its H - the first turn's H).

    H is the top-10 entropy summed over a turn's first `tokens`, divided by ln of the vocabulary size.
    """
    yield from fork_after_turns(tree, tree.roots, tries, tokens, lambda rise, streak: alpha + beta * rise)


def turn_entropy(tree: Tree, step: Step, tokens: int) -> float:
    entropies = [entropy for call in step.calls for entropy in call.signals.get(TOP_ENTROPY, ())]
    return sum(entropies[:tokens]) / math.log(tree.vocab_size)


def fork_after_turns(
    tree: Tree, roots: int, tries: int, tokens: int, probability: Callable[[float, int], float]
) -> Plans:
    """Advance all episodes in lockstep, a turn a round, and after each turn maybe fork the unfinished ones.

    `probability` gets the rise in entropy since the first turn, and how many rounds in a row have forked.
    It looks only backwards, so it does not matter that each episode has already been played to its end.
    """
    yield tree.fresh(roots)
    active: list[tuple[Episode, int]] = [(episode, 0) for episode in tree.latest]  # With its first round.
    streak = 0
    for now in itertools.count(1):
        active = [(e, start) for e, start in active if is_rewarded(e) and len(e.steps) > now - start]
        attempts, starts = list[Attempt](), list[int]()
        for episode, start in active:
            first, latest = (turn_entropy(tree, episode.steps[t], tokens) for t in (0, now - start - 1))
            for _ in range(tries):
                if len(attempts) < tree.room and tree.rng.random() < probability(latest - first, streak):
                    attempts.append(tree.fork(episode, now - start))
                    starts.append(start)
        streak = streak + 1 if attempts else 0
        if not tree.room:
            return
        if not active:
            attempts, starts = tree.fresh(1), [now]
        if attempts:
            yield attempts
            active += zip(tree.latest, starts, strict=True)
