"""APPO's forking rule: branch just after high-entropy tokens."""

from statistics import fmean, pstdev

from saltus.declarations import declare
from saltus.rollout.tree import Plans, Tree, take_cyclically


@declare(needs=["sampler_entropy"])
def uncertain_tokens(tree: Tree) -> Plans:
    """APPO: keep a token, other than whitespace, whose entropy is high for its episode; resample the rest."""
    yield tree.fresh(tree.roots)
    candidates = []
    for episode in tree.sound:
        tokens = tree.sampled_tokens(episode)
        entropies = [entropy for _, entropy in tokens] or [0.0]
        mean, std = fmean(entropies), pstdev(entropies)
        for (turn, call, i), entropy in tokens:
            if tree.decode(episode.steps[turn].calls[call].reply[i : i + 1]).strip():
                candidates.append(((entropy - mean) / (std + 1e-6), episode, (turn, call, i + 1)))
    candidates.sort(key=lambda candidate: -candidate[0])
    yield [tree.fork(episode, *place) for _, episode, place in take_cyclically(candidates, tree.room)]
