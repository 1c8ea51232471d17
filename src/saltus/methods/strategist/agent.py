"""An adviser that steers an actor, as in explicit policy optimisation."""

from collections import defaultdict
from functools import partial

from pydantic import PositiveInt

from saltus.declarations import declare
from saltus.recipe.roles import requires_roles
from saltus.records import Content
from saltus.rollout.game import Game
from saltus.rollout.policy import Policy
from saltus.rollout.roles import Prompts, Roles, saying

PROMPTS = {
    "adviser": "In a few words, give the strategy for the next move.",
    "actor": "Make the next move, by the strategy in the last line.",
}


@declare(check=partial(requires_roles, PROMPTS))
async def advised(env: Game, model: Policy, advice_tokens: PositiveInt = 32, prompts: Prompts = None) -> None:
    """Before each move the adviser writes a strategy in free text. Both roles see all that came before."""
    cast = Roles(env, model, PROMPTS | (prompts or {}))
    sides: dict[str | None, list[Content]] = defaultdict(list)
    while not env.done:
        lines = sides[env.observation.actor]
        lines.append(env.observation.content)
        lines.append(advice := await cast.ask("adviser", lines, tokens=advice_tokens))
        lines.append(
            action := await cast.ask("actor", lines, env.observation.choices, saying(advice), acts=True)
        )
        await env.step(action)
