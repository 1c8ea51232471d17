"""MAGRPO's team: agents that move at the same time, and do not see one another's part."""

from functools import partial
from typing import Annotated

from pydantic import Field

from saltus.declarations import declare
from saltus.errors import SaltusError
from saltus.recipe.roles import requires_roles
from saltus.recipe.schema import Recipe
from saltus.records import Content
from saltus.rollout.game import Game
from saltus.rollout.policy import Policy
from saltus.rollout.roles import Prompts, Roles

PROMPT = "Write only part {} of the {} parts of the next action."


def _check(recipe: Recipe) -> None:
    if len(recipe.rollout.roles) < 2:
        raise SaltusError(
            "the agent jointly needs two or more [rollout.roles], one for each part of an action"
        )
    requires_roles(recipe.rollout.roles, recipe)


@declare(check=_check)
async def jointly(
    env: Game, model: Policy, gap: Annotated[str, Field(min_length=1)] = " ", prompts: Prompts = None
) -> None:
    """Each role of `rollout.roles`, in order, writes a part. The action is the parts with `gap` between.

    A role sees the observations and its own earlier parts.
    """
    roles = list(env.settings.roles)
    own = {role: PROMPT.format(at + 1, len(roles)) for at, role in enumerate(roles)}
    cast, histories = Roles(env, model, own | (prompts or {})), [list[Content]() for _ in roles]

    def part(at: int, action: str) -> str:
        if len(parts := action.split(gap, len(roles) - 1)) < len(roles):
            raise SaltusError(f"the action {action!r:.60} has no {len(roles)} parts by agent.gap = {gap!r}")
        return parts[at]

    while not env.done:
        seen, said = env.observation, []
        for at, (role, history) in enumerate(zip(roles, histories, strict=True)):
            choices = list(dict.fromkeys(part(at, choice) for choice in seen.choices or ()))
            said.append(await cast.ask(role, [*history, seen.content], choices or None, partial(part, at)))
            history += [seen.content, said[-1]]
        await env.step(gap.join(said))
