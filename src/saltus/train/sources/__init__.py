"""Where an update's episodes come from."""

from saltus.parts import Part
from saltus.train.sources.branching import Branching
from saltus.train.sources.chains import Chains
from saltus.train.sources.curricula.conditioning import RewardConditioned, RewardLabelled
from saltus.train.sources.curricula.difficulty import Dtac, Screened
from saltus.train.sources.curricula.lengths import EarlyStop, Horizons
from saltus.train.sources.experience import Experience
from saltus.train.sources.instructions import Instructions
from saltus.train.sources.retries import Refill, Retries
from saltus.train.sources.reverse import ReverseTurns
from saltus.train.sources.roles import BothSides, FadingExpert
from saltus.train.sources.rollouts import Source
from saltus.train.sources.stored import OneStep, Stored

__all__ = ["BUILT_IN", "Source"]

BUILT_IN: dict[str, Part] = {
    "rollouts": Source,
    "refill": Refill,
    "stored": Stored,
    "one_step": OneStep,
    "chains": Chains,
    "instructions": Instructions,
    "experience": Experience,
    "branching": Branching,
    "reverse_turns": ReverseTurns,
    "retries": Retries,
    "horizons": Horizons,
    "early_stop": EarlyStop,
    "reward_labelled": RewardLabelled,
    "reward_conditioned": RewardConditioned,
    "screened": Screened,
    "dtac": Dtac,
    "both_sides": BothSides,
    "fading_expert": FadingExpert,
}
