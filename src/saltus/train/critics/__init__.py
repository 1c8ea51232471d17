"""Critics: a second model, or a second adapter, that learns what states and actions are worth."""

from saltus.parts import Part
from saltus.train.critics.base import Critic
from saltus.train.critics.guiding import Guiding
from saltus.train.critics.off_policy import OffPolicy
from saltus.train.critics.privileged import Privileged
from saltus.train.critics.values import Values

__all__ = ["BUILT_IN", "Critic"]

BUILT_IN: dict[str, Part] = {"values": Values, "archer": OffPolicy, "sweet": Privileged, "ivo": Guiding}
