"""Agents playing environments."""

from saltus.rollout.attempts import Attempt
from saltus.rollout.chat import chat
from saltus.rollout.game import Game
from saltus.rollout.play import Arena
from saltus.rollout.policy import Policy
from saltus.rollout.recap import recap
from saltus.rollout.replies import Reply
from saltus.rollout.settings import RolloutSettings
from saltus.rollout.tally import Tally

__all__ = ["Arena", "Attempt", "Game", "Policy", "Reply", "RolloutSettings", "Tally", "chat"]

BUILT_IN = {"chat": chat, "recap": recap}
