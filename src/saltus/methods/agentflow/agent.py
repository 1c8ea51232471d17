"""AgentFlow's four modules around one memory."""

from functools import partial

from pydantic import NonNegativeInt, PositiveInt

from saltus.declarations import declare
from saltus.recipe.roles import requires_roles
from saltus.records import Content
from saltus.rollout.game import Game
from saltus.rollout.policy import Policy
from saltus.rollout.roles import Prompts, Roles, saying

PROMPTS = {
    "analyst": "Say what must be found out to answer.",
    "planner": "Say what to look up next.",
    "executor": "Write the one command that carries out the plan.",
    "verifier": "Say stop if the notes hold the answer, or else continue.",
    "generator": "Answer from the notes.",
}


@declare(check=partial(requires_roles, PROMPTS))
async def agentflow(
    env: Game,
    model: Policy,
    turns: PositiveInt = 3,
    analysis_tokens: NonNegativeInt = 32,
    free_text: bool = False,
    answer: str = "answer",
    prompts: Prompts = None,
) -> None:
    """Plan, execute and verify for up to `turns` turns, and then generate the answer.

    A plan is one of the environment's choices, where it has any, unless `free_text`.
    """
    cast = Roles(env, model, PROMPTS | (prompts or {}), answer)
    query, memory, analysis = env.observation.content, list[Content](), ""

    def exploring(action: str) -> str | None:
        """Plans at random in a warm-up, so that the other roles meet every plan."""
        if tools := cast.tools:
            return cast.draw.choice(tools)
        return None if cast.is_answer(action) else action

    def verdict(action: str) -> str:
        return "stop" if cast.is_answer(action) else "continue"

    if analysis_tokens:
        analysis = await cast.ask("analyst", [query], lesson=saying(None), tokens=analysis_tokens)
    for turn in range(1, turns + 1):
        plan = await cast.ask(
            "planner", [query, analysis, *memory], None if free_text else cast.tools, exploring
        )
        memory.append(await cast.run(await cast.ask("executor", [plan], cast.tools, saying(plan), acts=True)))
        if env.done:
            return
        if (
            turn < turns
            and await cast.ask("verifier", [query, *memory], ("continue", "stop"), verdict) == "stop"
        ):
            break
    await cast.answer("generator", [query, *memory])
