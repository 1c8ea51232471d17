"""The forking rule of the method `aepo`."""

import math
from statistics import fmean

from pydantic import NonNegativeFloat, PositiveInt

from saltus.declarations import declare
from saltus.methods.arpo.forks import _as_they_go, _opening_entropy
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
    """AEPO: as ARPO, but less after forks in a row. With `probe`, a spare episode decides on the roots."""
    roots = tree.roots
    if probe:
        yield tree.fresh(1)
        tree.discard(spare := tree.latest[0])
        if entropies := [_opening_entropy(tree, step, tokens) for step in spare.steps]:
            share = 1 / (1 + math.exp(-0.5 * (entropies[0] - fmean(entropies))))
            roots = min(int(tree.budget * share) + 1, tree.budget)

    def chance(rise: float, streak: int) -> float:
        left = 1 - penalty * streak
        return 1 - 0.5 / left + beta * rise if left > 0 else 0.0

    yield from _as_they_go(tree, roots, tries, tokens, chance)
