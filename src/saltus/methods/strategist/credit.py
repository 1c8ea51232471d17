"""The advantage estimator of the method `strategist`."""

from saltus.credit import steps
from saltus.credit.contract import Credit, Fraction, Weight, method
from saltus.credit.episode_level import episode_term
from saltus.credit.pooling import normalise
from saltus.records import Episode


@method(source="description", reference="EPO: explicit policy optimization", signal_settings=["process"])
def strategist(
    group: list[Episode], gamma: Fraction = 0.99, process: str | None = None, process_weight: Weight = 0.5
) -> list[Credit]:
    """The return from each turn on, process rewards included, among the group's at that turn.

    A_t = Z(sum_u gamma^(u-t) (r_u + process_weight * p_u)), where `process` names the signal p
    """
    paid = steps.rewards(group)
    if process:
        paid = paid + process_weight * steps.signal(group, process)
    returns, magnitudes = steps.returns(group, gamma, paid)
    advantages = normalise(returns, steps.turns(group), magnitudes)
    return steps.split(group, advantages, base=episode_term(group))
