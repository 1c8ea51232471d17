"""MAGRPO's team: agents that act at the same time, and each write one part of a joint action."""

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
from saltus.rollout.roles import Prompts, Team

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
    """Each role of `rollout.roles`, in order, writes a part of the action. The parts are joined by `gap`.

    A role sees only the observations and its own earlier parts. `prompts` can tell each what its part is.
    """
    roles = list(env.settings.roles)
    defaults = {role: PROMPT.format(i + 1, len(roles)) for i, role in enumerate(roles)}
    team, histories = Team(env, model, defaults | (prompts or {})), [list[Content]() for _ in roles]

    def part(i: int, action: str) -> str:
        parts = action.split(gap, len(roles) - 1)
        if len(parts) < len(roles):
            raise SaltusError(f"the action {action!r:.60} has no {len(roles)} parts by agent.gap = {gap!r}")
        return parts[i]

    while not env.done:
        observation, replies = env.observation, []
        for i, (role, history) in enumerate(zip(roles, histories, strict=True)):
            choices = list(dict.fromkeys(part(i, choice) for choice in observation.choices or ()))
            replies.append(
                await team.ask(role, [*history, observation.content], choices or None, partial(part, i))
            )
            history += [observation.content, replies[-1]]
        await env.step(gap.join(replies))
