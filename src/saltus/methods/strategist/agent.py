"""EPO's team: an adviser that steers an actor with strategies in free text."""

from collections import defaultdict
from functools import partial

from pydantic import PositiveInt

from saltus.declarations import declare
from saltus.recipe.roles import requires_roles
from saltus.records import Content
from saltus.rollout.game import Game
from saltus.rollout.policy import Policy
from saltus.rollout.roles import Prompts, Team, teach

PROMPTS = {
    "adviser": "In a few words, give the strategy for the next move.",
    "actor": "Make the next move, by the strategy in the last line.",
}


@declare(check=partial(requires_roles, PROMPTS))
async def advised(env: Game, model: Policy, advice_tokens: PositiveInt = 32, prompts: Prompts = None) -> None:
    """Before each action, an adviser writes a strategy of up to `advice_tokens`, and then an actor acts.

    Both roles see their side's whole history. `prompts` replaces their system prompts.
    """
    team = Team(env, model, PROMPTS | (prompts or {}))
    sides: dict[str | None, list[Content]] = defaultdict(list)
    while not env.done:
        lines = sides[env.observation.actor]
        lines.append(env.observation.content)
        advice = await team.ask("adviser", lines, max_tokens=advice_tokens)
        lines.append(advice)
        action = await team.ask("actor", lines, env.observation.choices, teach(advice), with_tools=True)
        lines.append(action)
        await env.step(action)
