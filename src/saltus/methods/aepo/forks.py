"""AEPO's forking rule: split the budget by entropy, and damp consecutive forks."""

import math
from statistics import fmean

from pydantic import NonNegativeFloat, PositiveInt

from saltus.declarations import declare
from saltus.methods.arpo.forks import fork_after_turns, turn_entropy
from saltus.rollout.tree import Plans, Tree


@declare(needs=["sampler_entropy"])
def entropy_balance(
    tree: Tree,
    beta: float = 0.2,
    penalty: NonNegativeFloat = 0.05,
    probe: bool = True,
    tries: PositiveInt = 1,
    tokens: PositiveInt = 20,
) -> Plans:
    """AEPO: ARPO's rule, with a `penalty` for each round in a row that has forked.

    With `probe`, one extra episode, which is discarded, decides how much of the budget goes to roots.
    """
    roots = tree.roots
    if probe:
        yield tree.fresh(1)
        [probe_episode] = tree.latest
        tree.discard(probe_episode)
        entropies = [turn_entropy(tree, step, tokens) for step in probe_episode.steps]
        if entropies:
            share = 1 / (1 + math.exp(-0.5 * (entropies[0] - fmean(entropies))))
            roots = min(int(tree.budget * share) + 1, tree.budget)

    def probability(rise: float, streak: int) -> float:
        damping = 1 - penalty * streak
        return 1 - 0.5 / damping + beta * rise if damping > 0 else 0.0

    yield from fork_after_turns(tree, roots, tries, tokens, probability)
