"""EAPO's player, which may ask an expert in training."""

from collections.abc import Awaitable, Callable

from pydantic import PositiveInt

from saltus import parts
from saltus.declarations import declare
from saltus.recipe.roles import requires_roles
from saltus.recipe.schema import Recipe
from saltus.records import Content
from saltus.rollout.game import Game
from saltus.rollout.policy import Policy
from saltus.rollout.roles import Prompts, Roles, saying
from saltus.rollout.teachers import expert_play

CHANCE = "expert_chance"
"""A key of `Attempt.given`: how likely the expert is to answer. Without it there is none to ask."""
ASK, REFUSAL = "ask", "The expert does not answer."
PROMPTS = {"policy": f"Before a move, you may say {ASK} to consult an expert."}


def _expert(name: str) -> Callable[[Game, str], Awaitable[str]]:
    return parts.load(name, {"environment": lambda env, question: expert_play(env, 0)}, "expert")


def _check(recipe: Recipe) -> None:
    requires_roles(PROMPTS, recipe)
    _expert(recipe.agent["expert"])


@declare(check=_check)
async def consulting(
    env: Game, model: Policy, expert: str = "environment", requests: PositiveInt = 3, prompts: Prompts = None
) -> None:
    """Before a move, and `requests` times in all, it may ask `expert`: an `async` function (env, question).

    What the expert says joins the prompt, and so bears no loss.
    """
    chance, lines = env.attempt.given.get(CHANCE), list[Content]()
    cast = Roles(env, model, {"policy": ""} if chance is None else PROMPTS | (prompts or {}))

    def curious(action: str) -> str:
        return cast.draw.choice([action, ASK])

    while not env.done:
        lines.append(env.observation.content)
        choices, asked = env.observation.choices, False
        if chance is None or not requests:
            action = await cast.ask("policy", lines, choices, acts=True)
        else:
            action = await cast.ask("policy", lines, choices and [*choices, ASK], curious, acts=True)
            verb, _, question = action.partition(" ")
            asked = verb == ASK and action not in (choices or ())
            if asked:
                requests -= 1
                if cast.draw.random() < chance:
                    advice = await _expert(expert)(env, question)
                    lines += [action, f"Expert: {advice}"]
                    action = await cast.ask("policy", lines, choices, saying(advice), acts=True)
                else:
                    lines += [action, REFUSAL]
                    action = await cast.ask("policy", lines, choices, acts=True)
        env.signals["asked"] = float(asked)
        await env.step(action)
        lines.append(action)
