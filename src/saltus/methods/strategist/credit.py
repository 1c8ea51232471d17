"""The adviser's advantage: the return that followed its advice, process rewards included."""

from saltus.credit import steps
from saltus.credit.contract import Credit, Fraction, Weight, method
from saltus.credit.episode_level import episode_term
from saltus.credit.normalisation import normalise
from saltus.records import Episode


@method(source="description", reference="EPO: explicit policy optimization", signal_settings=["process"])
def strategist(
    group: list[Episode], gamma: Fraction = 0.99, process: str | None = None, process_weight: Weight = 0.5
) -> list[Credit]:
    """Standardise each step's discounted return among the group's steps at the same turn.

    A_t = Z(sum_u gamma^(u-t) (r_u + process_weight * p_u)), where `process` names the signal p
    """
    rewards = steps.rewards(group)
    if process:
        rewards = rewards + process_weight * steps.signal(group, process)
    returns, magnitudes = steps.returns(group, gamma, rewards)
    advantages = normalise(returns, steps.turns(group), magnitudes)
    return steps.split(group, advantages, base=episode_term(group))
