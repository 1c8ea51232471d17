"""The data selection of the method `sweet_rl`."""

from pydantic import PositiveInt

from saltus.records import Episode
from saltus.selection.building import gives, paired
from saltus.selection.sampling import _tries
from saltus.signals import Means


@gives("pairs", needs=["critic"])
def by_critic(
    episodes: list[Episode],
    means: Means,
    states: PositiveInt = 16,
    tries: PositiveInt = 16,
    pairs: PositiveInt = 4,
) -> list[Episode]:
    """SWEET-RL: of many actions at one state, one from the critic's better half with one from its worse."""
    tried = _tries(episodes, means, states, tries)
    judged = [(own, float(lead)) for own, [lead] in zip(tried, means.critic.score(tried), strict=True)]
    found = []
    for start in range(0, len(judged), tries):
        ranked = sorted(judged[start : start + tries], key=lambda pair: pair[1])
        for _ in range(pairs * (tries > 1)):
            (better, high), (worse, low) = map(
                means.draw.choice, (ranked[tries // 2 :], ranked[: tries // 2])
            )
            found += [(better, worse, high - low)] if high > low else []
    return paired(found, means)
