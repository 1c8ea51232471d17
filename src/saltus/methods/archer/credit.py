"""The advantage estimator of the method `archer`."""

from saltus.credit.contract import method
from saltus.records import Episode


@method(source="code", reference="arXiv:2402.19446", signals=["lead"], needs_reward=False)
def critic_lead(group: list[Episode]) -> list[list[float]]:
    """What the critic makes of the action, less what it makes of the state.

    A_t = Q(s_t, a_t) - V(s_t)
    """
    return [[step.signals["lead"] for step in episode.steps] for episode in group]
