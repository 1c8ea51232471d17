"""DiaTool-DPO's weights for the turns of a dialogue."""

from saltus.methods.dmpo.turn_weights import remaining_share


def normalised(turns: int, gamma: float) -> list[float]:
    """Turn k weighs u_k / sum(u), so that long and short dialogues count alike."""
    shares = remaining_share(turns, gamma)
    return [share / sum(shares) for share in shares]
