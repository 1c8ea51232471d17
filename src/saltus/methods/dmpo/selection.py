"""DMPO's preference pairs: the expert's episode against the policy's."""

from saltus.records import Episode
from saltus.rollout.played import in_groups, reward_of, rewarded
from saltus.selection import gives, paired
from saltus.selection.experts import groups_with_experts
from saltus.signals import Means


@gives("pairs", needs=["expert", "rewards"])
def against_expert(episodes: list[Episode], means: Means) -> list[Episode]:
    """Pair the expert's episode with each that has a lower reward. In a log, a group's best is its expert."""
    if means.logged:
        groups = [(group, max(group, key=reward_of)) for group in in_groups(rewarded(episodes))]
    else:
        groups = groups_with_experts(rewarded(episodes), means)
    pairs = (
        (expert, episode, reward_of(expert) - reward_of(episode))
        for group, expert in groups
        for episode in group
        if not expert.broken and reward_of(expert) > reward_of(episode)
    )
    return paired(pairs, means)
