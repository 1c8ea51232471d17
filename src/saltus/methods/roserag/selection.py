"""The data selection of the method `roserag`."""

from saltus.credit.steps import succeeded
from saltus.records import Episode
from saltus.rollout.played import calls_of, decided, in_groups
from saltus.selection.building import gives, paired
from saltus.signals import Means
from saltus.signals.rescoring import mean_logprobs


@gives("pairs", needs=["groups", "outcomes"])
def contrast(episodes: list[Episode], means: Means) -> list[Episode]:
    """RoseRAG: the success that the model finds least likely, with the failure that it finds likeliest."""
    episodes = [episode for episode in episodes if any(map(decided, episode.steps))]
    replies = list(map(calls_of, episodes))
    likelihood = dict(zip(map(id, episodes), mean_logprobs(means.arena.engine, replies), strict=True))
    pairs = []
    for group in in_groups(episodes):
        ranked = sorted(group, key=lambda own: likelihood[id(own)])
        right, wrong = ([own for own in ranked if succeeded(own) == side] for side in (True, False))
        pairs += [(right[0], wrong[-1], 1.0)] if right and wrong else []
    return paired(pairs, means)
