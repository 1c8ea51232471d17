"""ArCHer's advantage estimator, which passes on the critic's Q - V."""

from saltus.credit.contract import method
from saltus.records import Episode


@method(source="code", reference="arXiv:2402.19446", signals=["lead"], needs_reward=False)
def critic_lead(group: list[Episode]) -> list[list[float]]:
    """Each step gets the advantage that the critic estimates for its action.

    A_t = Q(s_t, a_t) - V(s_t)
    """
    return [[step.signals["lead"] for step in episode.steps] for episode in group]
