"""The forking rule of the method `cbpo`."""

import math
from collections import Counter
from statistics import fmean

from pydantic import NonNegativeFloat, PositiveInt

from saltus.declarations import declare
from saltus.engine.uncertainty import TOP_ENTROPY
from saltus.records import Place
from saltus.rollout.tree import Plans, Tree, decisions


@declare(needs=["sampler_entropy"])
def uncertain_windows(
    tree: Tree,
    window: PositiveInt = 20,
    every: PositiveInt = 64,
    candidates: PositiveInt = 3,
    alpha: float = 0.2,
    gamma: float = 2.0,
    least: NonNegativeFloat = 0.25,
    path_decay: NonNegativeFloat = 0.2,
    node_decay: NonNegativeFloat = 0.2,
    per_path: PositiveInt = 4,
    per_node: PositiveInt = 3,
) -> Plans:
    """CBPO: fork before windows with more entropy than the episode's first, spread over paths and places."""
    yield tree.fresh(tree.roots)
    parents, raw = tree.sound, dict[tuple[int, Place], float]()
    for number, episode in enumerate(parents):
        tokens = decisions(episode, TOP_ENTROPY)
        entropies = {
            tokens[at][0]: fmean(own for _, own in tokens[at : at + window]) / math.log(tree.vocabulary)
            for at in range(0, len(tokens), every)
        }
        scores = {
            place: min(1, max(0, alpha + gamma * (own - entropies[tokens[0][0]])))
            for place, own in entropies.items()
        }
        best = sorted(scores, key=lambda place: -scores[place])[:candidates]
        raw |= {(number, place): scores[place] for place in sorted(best)}
    on_path, on_node, plans = Counter[int](), Counter[tuple[int, Place]](), []
    for _ in range(tree.room):
        balanced = {
            key: score / ((1 + on_path[key[0]]) ** path_decay * (1 + on_node[key]) ** node_decay)
            for key, score in raw.items()
            if on_path[key[0]] < per_path and on_node[key] < per_node
        }
        if max(balanced.values(), default=0) <= least:
            break
        number, place = chosen = max(balanced, key=balanced.__getitem__)
        on_path[number] += 1
        on_node[chosen] += 1
        plans.append(tree.fork(parents[number], *place))
    yield plans
