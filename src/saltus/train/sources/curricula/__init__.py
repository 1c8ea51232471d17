"""Sources that choose which tasks are played, how, and for how long."""

from saltus.parts import Part
from saltus.train.sources.curricula.conditioning import RewardConditioned, RewardLabelled
from saltus.train.sources.curricula.difficulty import Dtac, Screened
from saltus.train.sources.curricula.lengths import EarlyStop, Horizons

BUILT_IN: dict[str, Part] = {
    "horizons": Horizons,
    "early_stop": EarlyStop,
    "reward_labelled": RewardLabelled,
    "reward_conditioned": RewardConditioned,
    "screened": Screened,
    "dtac": Dtac,
}
