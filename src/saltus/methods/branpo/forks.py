"""The forking rule of the method `branpo`."""

from statistics import fmean

from saltus.credit.by_trees import SPLIT
from saltus.credit.steps import succeeded
from saltus.declarations import declare
from saltus.records import Episode
from saltus.rollout.played import is_sound
from saltus.rollout.tree import WHOLE_GROUP, Plans, Tree


def _depths(episode: Episode, rate: float, usual_turns: float) -> list[int]:
    """How many last turns to draw again, for each try."""
    if episode.ending in ("reply_length", "context_length") or not episode.steps[-1].valid:
        return []
    if 0.5 < rate < 1 and succeeded(episode) and len(episode.steps) - usual_turns >= 0.1:
        return [2] * 5
    if rate == 1:
        return [1]
    if rate < 0.5 and not succeeded(episode):
        return [1, 1, 2, 2, 3, 3]
    return [1, 1, 2, 2] if rate <= 0.75 or not succeeded(episode) else []


def _is_contrast(one: Episode, other: Episode, rate: float) -> bool:
    if succeeded(one) != succeeded(other):
        return True
    only_length_differs = one.reward == other.reward and len(one.steps) != len(other.steps)
    return 0.5 < rate < 1 and bool(succeeded(one)) and only_length_differs


@declare(gives=[WHOLE_GROUP])  # An episode that it has not searched from would be out of place.
def contrasts(tree: Tree) -> Plans:
    """BranPO: play the last turns again, ever further back, until they end otherwise. Keep only that try."""
    yield tree.fresh(tree.roots)
    sound = tree.sound
    turns = [len(episode.steps) for episode in sound if succeeded(episode)]
    rate = len(turns) / max(1, len(sound))
    searches = [(episode, _depths(episode, rate, fmean(turns or [0]))) for episode in sound]
    while tried := [(episode, depths) for episode, depths in searches if depths][: tree.room]:
        splits = [max(0, len(episode.steps) - depths.pop(0)) for episode, depths in tried]
        yield [tree.fork(episode, split) for (episode, _), split in zip(tried, splits, strict=True)]
        for (episode, depths), split, other in zip(tried, splits, tree.latest, strict=True):
            tree.note(episode, **{SPLIT: split})
            if is_sound(other) and _is_contrast(episode, other, rate):
                depths.clear()
            else:
                tree.discard(other)
