"""Improving text with the weights frozen: instructions, teams of agents and experience."""

from saltus.evolve.ann import ANN
from saltus.evolve.lab import Lab
from saltus.evolve.loop import Method, Proposal
from saltus.evolve.memo import MEMO
from saltus.evolve.polca import POLCA
from saltus.evolve.prompt_replay import PromptReplay

__all__ = ["Lab", "Method", "Proposal"]

BUILT_IN = {"ann": ANN, "polca": POLCA, "memo": MEMO, "prompt_replay": PromptReplay}
