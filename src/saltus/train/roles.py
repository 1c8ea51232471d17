"""What a recipe's table of roles asks of a run."""

from saltus.errors import SaltusError
from saltus.rollout import RolloutSettings
from saltus.train import slots
from saltus.train.settings import Recipe


def adapters_of(recipe: Recipe) -> list[str]:
    """Those that a role names in any stage."""
    roles = (role for own in recipe.staged().values() for role in own.rollout.roles.values())
    return sorted({role.adapter for role in roles if role.adapter})


def trained_adapters(settings: RolloutSettings) -> set[str]:
    return {role.adapter for role in settings.roles.values() if role.adapter and role.trained}


def warming_up(settings: RolloutSettings) -> RolloutSettings:
    """With the roles that train only in the warm-up set to train."""
    roles = {
        name: role.model_copy(update={"trained": role.trained or role.warms_up})
        for name, role in settings.roles.items()
    }
    return settings.model_copy(update={"roles": roles})


def check_roles(recipe: Recipe) -> None:
    roles, objective = recipe.rollout.roles.values(), slots.make_objective(recipe.objective)
    if roles and recipe.train.updates and not any(role.trained for role in roles):
        raise SaltusError("every role in rollout.roles is frozen, so there is nothing to train")
    if not any(role.adapter for role in roles):
        return
    if recipe.cluster.samples_elsewhere or recipe.cluster.ranks > 1:
        raise SaltusError(
            "a role with an adapter of its own needs the sampler in this process, on one trainer; "
            "leave out [cluster], or the role's adapter"
        )
    if trained_adapters(recipe.rollout) and (
        objective.needs("gradients") or any(term.observes for term in objective.terms)
    ):
        raise SaltusError(
            "objective.clipped.calm_above and objective.anchor know only the policy's weights; "
            "leave them out, or the adapters of the roles that train"
        )
