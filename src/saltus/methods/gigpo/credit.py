"""GiGPO: an episode-level advantage, plus a step-level one among steps from the same state."""

from saltus.credit import steps, tree
from saltus.credit.contract import Credit, Fraction, Pool, Weight, method
from saltus.credit.episode_level import episode_term
from saltus.credit.matching import by_characters, match, states
from saltus.credit.normalisation import normalise
from saltus.records import Episode


@method(source="vectors", reference="arXiv:2505.10978")
def gigpo(
    group: list[Episode],
    gamma: Fraction = 0.95,
    step_weight: Weight = 1.0,
    pool: Pool = "episodes",
    divide_by_std: bool = True,
    similarity: Fraction | None = None,
) -> list[Credit]:
    """GRPO, plus the step's return against others from the same state.

    A_t = Z(R; the group) + step_weight * Z(G_t; the steps taken in the same state)

    States match exactly, or with `similarity`, if difflib's ratio for their observations reaches it.
    """
    similar = None if similarity is None else by_characters(similarity)
    keys = [key for episode in group for key in states(episode, as_seen=similar is not None)[:-1]]
    same_state = match(keys, similar)
    returns, magnitudes = steps.returns(group, gamma)
    base = episode_term(group, pool, divide_by_std)
    step_term = normalise(
        returns, same_state, magnitudes, divide_by_std=divide_by_std, copies=tree.copies(group)
    )
    return steps.split(group, base + step_weight * step_term, base=base, matches=same_state)
