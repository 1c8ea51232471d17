"""The forking rule of the method `at2po`."""

import math
from collections import Counter

from pydantic import NonNegativeFloat, PositiveInt

from saltus.credit import tree as credit_tree
from saltus.records import Episode
from saltus.rollout.tree import Plans, Tree, cycled


def uncertain_turns(tree: Tree, rounds: PositiveInt = 2, penalty: NonNegativeFloat = 0.05) -> Plans:
    """AT2PO: in each round, draw again the turns that were most surprising and have the fewest siblings."""
    yield tree.fresh(tree.roots)
    for left in range(rounds, 0, -1):
        if not (sound := tree.sound):
            return
        ids = credit_tree.nodes(sound)
        before = credit_tree.parents(sound, ids).tolist()
        places = [(episode.id, turn) for episode in sound for turn in range(len(episode.steps))]
        node, children = dict(zip(places, ids.tolist(), strict=True)), Counter(before)
        scored: list[tuple[float, Episode | None, int]] = [
            (e.steps[t].surprise - penalty * (children[before[node[e.id, t]]] - 1), e, t)
            for e, t in tree.own_turns()
            if t < len(e.steps) - 1
        ]
        scored.append((-penalty * (children[len(before)] - 1), None, 0))  # The root.
        best = cycled(sorted(scored, key=lambda own: -own[0]), math.ceil(tree.room / left))
        yield [tree.fork(e, turn) if e else tree.fresh(1)[0] for _, e, turn in best]
