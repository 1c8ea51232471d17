"""SWEET-RL's preference pairs, which are single actions that the critic has ranked."""

from pydantic import PositiveInt

from saltus.records import Episode
from saltus.selection import gives, paired
from saltus.selection.resampling import resample_actions
from saltus.signals import Means


@gives("pairs", needs=["critic"])
def by_critic(
    episodes: list[Episode],
    means: Means,
    states: PositiveInt = 16,
    tries: PositiveInt = 16,
    pairs: PositiveInt = 4,
) -> list[Episode]:
    """Sample `tries` actions at each of `states` states, and rank them by the critic.

    Each of a state's `pairs` is a random action of the better half with one of the worse. Ties are skipped.
    """
    actions = resample_actions(episodes, means, states, tries)
    scores = [float(score) for [score] in means.critic.score(actions)]
    preferences = []
    for start in range(0, len(actions), tries):
        ranked = sorted(range(start, start + tries), key=scores.__getitem__)
        for _ in range(pairs if tries > 1 else 0):
            better, worse = means.draw.choice(ranked[tries // 2 :]), means.draw.choice(ranked[: tries // 2])
            if scores[better] > scores[worse]:
                preferences.append((actions[better], actions[worse], scores[better] - scores[worse]))
    return paired(preferences, means)
