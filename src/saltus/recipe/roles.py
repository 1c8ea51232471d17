"""What a recipe's table of roles asks of a run."""

from collections.abc import Collection

from saltus.errors import SaltusError, unknown
from saltus.recipe.schema import Recipe, Settings
from saltus.rollout import RolloutSettings
from saltus.rollout.teachers import TEACHERS


def adapters_of(recipe: Settings) -> list[str]:
    """The adapters that roles name, in any stage."""
    roles = (role for stage in recipe.staged().values() for role in stage.rollout.roles.values())
    return sorted({role.adapter for role in roles if role.adapter})


def trained_adapters(settings: RolloutSettings) -> set[str]:
    return {role.adapter for role in settings.roles.values() if role.adapter and role.trained}


def warming_up(settings: RolloutSettings) -> RolloutSettings:
    """The warm-up's settings, in which the roles that train only then are switched on."""
    roles = {
        name: role.model_copy(update={"trained": role.trained or role.warms_up})
        for name, role in settings.roles.items()
    }
    return settings.model_copy(update={"roles": roles})


def requires_roles(roles: Collection[str], recipe: Recipe) -> None:
    """For the `check` of an agent that has these roles: the recipe must speak of just those."""
    listed, prompts = recipe.rollout.roles, recipe.agent.settings.get("prompts") or ()
    for table, names in (("rollout.roles", listed), ("agent.prompts", prompts)):
        for name in (name for name in names if name not in roles):
            raise SaltusError(f"{table}: {unknown('role', name, roles)}")
    for name in (name for name in roles if listed and name not in listed):
        raise SaltusError(f"the agent has a role {name!r}; add [rollout.roles.{name}]")
    if recipe.warmup.teacher not in TEACHERS:
        raise SaltusError("stored episodes do not say what each role said; set warmup.teacher to a player")
