"""The forking rule of the method `appo`."""

from statistics import fmean, pstdev

from saltus.declarations import declare
from saltus.engine.uncertainty import ENTROPY
from saltus.rollout.tree import Plans, Tree, cycled, decisions


@declare(needs=["sampler_entropy"])
def uncertain_tokens(tree: Tree) -> Plans:
    """APPO: keep a token whose entropy is high for its episode, and draw again what follows."""
    yield tree.fresh(tree.roots)
    scored = []
    for episode in tree.sound:
        tokens = decisions(episode, ENTROPY)
        entropies = [entropy for _, entropy in tokens] or [0.0]
        middle, spread = fmean(entropies), pstdev(entropies)
        for (turn, call, at), entropy in tokens:
            if tree.decode(episode.steps[turn].calls[call].reply[at : at + 1]).strip():
                scored.append(((entropy - middle) / (spread + 1e-6), episode, (turn, call, at + 1)))
    best = cycled(sorted(scored, key=lambda own: -own[0]), tree.room)
    yield [tree.fork(episode, *place) for _, episode, place in best]
