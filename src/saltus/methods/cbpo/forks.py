"""CBPO's forking rule: branch at high-entropy windows, balanced over episodes and places."""

import math
from collections import Counter
from statistics import fmean

from pydantic import NonNegativeFloat, PositiveInt

from saltus.declarations import declare
from saltus.engine.uncertainty import TOP_ENTROPY
from saltus.records import Place
from saltus.rollout.tree import Plans, Tree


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
    """CBPO: fork before windows that have more entropy than the episode's first.

    A window of `window` sampled tokens starts every `every` tokens, and scores alpha + gamma * (H - the first
    window's H). Each episode offers its best `candidates`. A score decays with the forks already on that
    episode (`path_decay`, at most `per_path`) and at that place (`node_decay`, at most `per_node`). Forking
    stops when no score is above `least`.
    """
    yield tree.fresh(tree.roots)
    parents, raw = tree.sound, dict[tuple[int, Place], float]()
    for number, episode in enumerate(parents):
        tokens = tree.sampled_tokens(episode, TOP_ENTROPY)
        entropies = {
            tokens[i][0]: fmean(h for _, h in tokens[i : i + window]) / math.log(tree.vocab_size)
            for i in range(0, len(tokens), every)
        }
        scores = {
            place: min(1, max(0, alpha + gamma * (entropy - entropies[tokens[0][0]])))
            for place, entropy in entropies.items()
        }
        best = sorted(scores, key=lambda place: -scores[place])[:candidates]
        raw |= {(number, place): scores[place] for place in sorted(best)}
    on_path, on_node, attempts = Counter[int](), Counter[tuple[int, Place]](), []
    for _ in range(tree.room):
        balanced = {
            key: score / ((1 + on_path[key[0]]) ** path_decay * (1 + on_node[key]) ** node_decay)
            for key, score in raw.items()
            if on_path[key[0]] < per_path and on_node[key] < per_node
        }
        if max(balanced.values(), default=0) <= least:
            break
        number, place = max(balanced, key=balanced.__getitem__)
        on_path[number] += 1
        on_node[number, place] += 1
        attempts.append(tree.fork(parents[number], *place))
    yield attempts
