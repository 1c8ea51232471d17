"""The `saltus` node of verl's configuration, which has four of a recipe's tables."""

from dataclasses import dataclass
from typing import Any

from omegaconf import OmegaConf
from pydantic import ValidationError

from saltus import parts
from saltus.credit import Estimator
from saltus.errors import SaltusError, unknown
from saltus.integrations.playing import Player
from saltus.recipe.environments import BoundEnv
from saltus.recipe.kinds import BoundAgent, BoundEstimator
from saltus.rollout import RolloutSettings

AGENT_LOOP, TRAINER = "saltus", "saltus_sync"
EPISODE_FIELD = "saltus_episode"

_TABLES = ("env", "agent", "credit", "rollout")
_VERL_SETS = {
    "tasks": "data.train_batch_size",
    "concurrency": "data.train_batch_size",
    "group_size": "actor_rollout_ref.rollout.n",
    "temperature": "actor_rollout_ref.rollout.temperature",
}
# For each of verl's settings: the value that is needed, and why.
_FIXED = {
    "algorithm.adv_estimator": ("grpo", "saltus.credit.method takes its place"),
    "algorithm.use_kl_in_reward": (False, "no estimator sees that penalty, so use the actor's use_kl_loss"),
    "algorithm.norm_adv_by_std_in_grpo": (True, "the estimator has settings of its own"),
    "critic.enable": (False, "no estimator reads a critic"),
    "reward.reward_model.enable": (False, "the environment gives the rewards"),
    "distillation.enabled": (False, "verl's teacher scores only an episode's last row"),
    "actor_rollout_ref.rollout.enable_rollout_routing_replay": (False, "the experts are not recorded"),
    "actor_rollout_ref.model.mtp.enable_rollout": (False, "the drafts are not recorded"),
}


@dataclass(frozen=True)
class Setup:
    player: Player
    estimator: Estimator


def read(node: Any) -> Setup:
    """Check the `saltus` node, and build its environment, agent and estimator."""
    if not OmegaConf.is_dict(node):
        raise SaltusError("verl's configuration has no saltus node; begin with +saltus.env.name=...")
    tables: Any = OmegaConf.to_container(node, resolve=True)
    for name, table in tables.items():
        if name not in _TABLES:
            raise unknown("key", f"saltus.{name}", [f"saltus.{known}" for known in _TABLES])
        if not isinstance(table, dict):
            raise SaltusError(f"saltus.{name} is a table; set one of its keys, as in +saltus.env.name=lake")
    env, agent = BoundEnv(tables.get("env", {})), BoundAgent(tables.get("agent", {}))
    player = Player(env.build(), agent.build(), _rollout(tables.get("rollout", {})))
    return Setup(player, BoundEstimator(tables.get("credit", {})).estimator)


def _rollout(table: dict[str, Any]) -> RolloutSettings:
    for key in table:
        if key in _VERL_SETS:
            raise SaltusError(f"saltus.rollout.{key} has no effect under verl; set {_VERL_SETS[key]} instead")
        if key not in RolloutSettings.model_fields:
            raise unknown("key in saltus.rollout", key, RolloutSettings.model_fields)
    try:
        return RolloutSettings(**table)
    except ValidationError as error:
        fault = error.errors()[0]
        raise parts.refusal(f"saltus.rollout.{fault['loc'][0]}", fault["input"], [fault]) from None


def check_verl(config: Any) -> None:
    for key, (needed, reason) in _FIXED.items():
        if (OmegaConf.select(config, key) or False) != needed:
            raise SaltusError(f"set {key}={needed}: {reason}")
