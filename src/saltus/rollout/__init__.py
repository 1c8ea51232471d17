"""Agents playing environments."""

from saltus.parts import Part
from saltus.rollout import hooks, roles
from saltus.rollout.adapting import rosa
from saltus.rollout.attempts import Attempt
from saltus.rollout.branching.tree import Tree
from saltus.rollout.chat import chat
from saltus.rollout.game import Game
from saltus.rollout.hooks.turns import Turn, hooked
from saltus.rollout.play import Arena
from saltus.rollout.policy import Policy
from saltus.rollout.recap import recap
from saltus.rollout.replies import Reply
from saltus.rollout.settings import RolloutSettings
from saltus.rollout.skills.agent import with_skills
from saltus.rollout.tally import Tally
from saltus.rollout.teams.agent import in_teams

__all__ = [
    "Arena",
    "Attempt",
    "Game",
    "Policy",
    "Reply",
    "RolloutSettings",
    "Tally",
    "Tree",
    "Turn",
    "chat",
    "hooked",
]

BUILT_IN: dict[str, Part] = {
    "chat": chat,
    "recap": recap,
    "rosa": rosa,
    "skills": with_skills,
    "teams": in_teams,
    **hooks.BUILT_IN,
    **roles.BUILT_IN,
}
