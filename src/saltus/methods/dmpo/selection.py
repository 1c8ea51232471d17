"""The data selection of the method `dmpo`."""

from saltus.records import Episode
from saltus.rollout.played import in_groups, reward_of, rewarded
from saltus.selection.building import gives, paired
from saltus.selection.privileged import _with_experts
from saltus.signals import Means


@gives("pairs", needs=["expert", "rewards"])
def against_expert(episodes: list[Episode], means: Means) -> list[Episode]:
    """DMPO: the expert's episode, with each that earned less. In a log, a group's best is its expert."""
    if means.logged:
        led = [(group, max(group, key=reward_of)) for group in in_groups(rewarded(episodes))]
    else:
        led = _with_experts(rewarded(episodes), means)
    pairs = (
        (expert, own, reward_of(expert) - reward_of(own))
        for group, expert in led
        for own in group
        if not expert.broken and reward_of(expert) > reward_of(own)
    )
    return paired(pairs, means)
