"""AT2PO's forking rule: resample whole turns, the highest-entropy ones first."""

import math
from collections import Counter

from pydantic import NonNegativeFloat, PositiveInt

from saltus.credit import tree as credit_tree
from saltus.records import Episode
from saltus.rollout.tree import Plans, Tree, take_cyclically


def uncertain_turns(tree: Tree, rounds: PositiveInt = 2, penalty: NonNegativeFloat = 0.05) -> Plans:
    """AT2PO: in each of `rounds`, resample the turns with the highest mean -log p, other than last ones.

    A turn's score falls by `penalty` for each sibling that it has.
    """
    yield tree.fresh(tree.roots)
    for rounds_left in range(rounds, 0, -1):
        episodes = tree.sound
        if not episodes:
            return
        ids = credit_tree.nodes(episodes)
        parents = credit_tree.parents(episodes, ids).tolist()
        places = [(episode.id, turn) for episode in episodes for turn in range(len(episode.steps))]
        node, children = dict(zip(places, ids.tolist(), strict=True)), Counter(parents)
        candidates: list[tuple[float, Episode | None, int]] = [
            (e.steps[t].surprise - penalty * (children[parents[node[e.id, t]]] - 1), e, t)
            for e, t in tree.sampled_turns()
            if t < len(e.steps) - 1
        ]
        candidates.append((-penalty * (children[len(parents)] - 1), None, 0))  # The root.
        candidates.sort(key=lambda candidate: -candidate[0])
        best = take_cyclically(candidates, math.ceil(tree.room / rounds_left))
        yield [tree.fork(e, turn) if e else tree.fresh(1)[0] for _, e, turn in best]
