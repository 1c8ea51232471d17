"""DMPO's weights for the turns k = 0, ..., T - 1 of an episode."""


def remaining_share(turns: int, gamma: float) -> list[float]:
    """Turn k weighs u_k = (1 - gamma^(T - k)) / (1 - gamma^T), which is 1 - k / T at gamma = 1."""
    if gamma == 1:
        return [1 - k / turns for k in range(turns)]
    return [(1 - gamma ** (turns - k)) / (1 - gamma**turns) for k in range(turns)]


def discounted(turns: int, gamma: float) -> list[float]:
    """Turn k weighs gamma^k u_k."""
    return [gamma**k * share for k, share in enumerate(remaining_share(turns, gamma))]
