"""Plain DPO's weights for the turns of an episode. Other methods provide theirs as `turns.NAME` too."""


def equal(turns: int, gamma: float) -> list[float]:
    """Every turn weighs 1."""
    return [1.0] * turns
