"""STEPO: an episode's advantage is divided by its number of steps."""

from saltus.credit import steps
from saltus.credit.contract import Credit, method
from saltus.credit.episode_level import episode_term
from saltus.records import Episode


@method(source="description", reference="arXiv:2607.09773")
def stepo(group: list[Episode]) -> list[Credit]:
    """GRPO's advantage, shared out over the episode's steps.

    A_t = Z(R) / T
    """
    base, lengths = episode_term(group), steps.lengths(group)
    return steps.split(group, base / lengths.repeat(lengths), base=base)
