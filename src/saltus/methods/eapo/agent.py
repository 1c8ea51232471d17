"""EAPO's agent, which may consult an expert during training."""

from collections.abc import Awaitable, Callable, Mapping
from typing import Any

from pydantic import PositiveInt

from saltus import parts
from saltus.declarations import declare
from saltus.recipe.roles import requires_roles
from saltus.recipe.schema import Recipe
from saltus.records import Content
from saltus.rollout.game import Game
from saltus.rollout.policy import Policy
from saltus.rollout.roles import Prompts, Team, teach
from saltus.rollout.teachers import expert_play

CHANCE = "expert_chance"
"""This key of `Attempt.given` is the chance that the expert answers. Without it, asking is not offered."""
ASK, REFUSAL = "ask", "The expert does not answer."
PROMPTS = {"policy": f"Before a move, you may say {ASK} to consult an expert."}


def _expert(name: str) -> Callable[[Game, str], Awaitable[str]]:
    return parts.load(name, {"environment": lambda env, question: expert_play(env, 0)}, "expert")


def _check(recipe: Recipe) -> None:
    requires_roles(PROMPTS, recipe)
    _expert(recipe.agent["expert"])


def _needs(settings: Mapping[str, Any]) -> list[str]:
    return ["teacher"] if settings["expert"] == "environment" else []


@declare(needs=_needs, check=_check)
async def consulting(
    env: Game, model: Policy, expert: str = "environment", requests: PositiveInt = 3, prompts: Prompts = None
) -> None:
    """Before an action the model may say `ask`, up to `requests` times in an episode.

    `expert` is `environment`, for its `expert()` method, or an `async` function of (env, question). Its
    advice joins the prompt, and so has no loss. `prompts.policy` replaces the offer of the expert.
    """
    chance, lines = env.attempt.given.get(CHANCE), list[Content]()
    team = Team(env, model, {"policy": ""} if chance is None else PROMPTS | (prompts or {}))

    def sometimes_ask(action: str) -> str:
        return team.rng.choice([action, ASK])

    while not env.done:
        lines.append(env.observation.content)
        choices, asked = env.observation.choices, False
        if chance is None or not requests:
            action = await team.ask("policy", lines, choices, with_tools=True)
        else:
            action = await team.ask(
                "policy", lines, choices and [*choices, ASK], sometimes_ask, with_tools=True
            )
            verb, _, question = action.partition(" ")
            asked = verb == ASK and action not in (choices or ())
            if asked:
                requests -= 1
                if team.rng.random() < chance:
                    advice = await _expert(expert)(env, question)
                    lines += [action, f"Expert: {advice}"]
                    action = await team.ask("policy", lines, choices, teach(advice), with_tools=True)
                else:
                    lines += [action, REFUSAL]
                    action = await team.ask("policy", lines, choices, with_tools=True)
        env.signals["asked"] = float(asked)
        await env.step(action)
        lines.append(action)
