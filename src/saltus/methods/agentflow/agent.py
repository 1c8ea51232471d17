"""AgentFlow's team: a planner, an executor, a verifier and a generator around one memory."""

from functools import partial

from pydantic import NonNegativeInt, PositiveInt

from saltus.declarations import declare
from saltus.recipe.roles import requires_roles
from saltus.records import Content
from saltus.rollout.game import Game
from saltus.rollout.policy import Policy
from saltus.rollout.roles import Prompts, Team, teach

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

    An analyst first reads the query, in up to `analysis_tokens`; 0 leaves it out. Where the environment lists
    choices, those that start with `answer` are final answers, and a plan is one of the others unless
    `free_text`. `prompts` replaces the system prompts of some roles.
    """
    team = Team(env, model, PROMPTS | (prompts or {}), answer)
    query, memory, analysis = env.observation.content, list[Content](), ""

    def random_plan(action: str) -> str | None:
        """The warm-up plans at random, so that the other roles meet every plan."""
        if team.lookups:
            return team.rng.choice(team.lookups)
        return None if team.is_answer(action) else action

    def verdict(action: str) -> str:
        return "stop" if team.is_answer(action) else "continue"

    if analysis_tokens:
        analysis = await team.ask("analyst", [query], lesson=teach(None), max_tokens=analysis_tokens)
    for turn in range(1, turns + 1):
        plans = None if free_text else team.lookups
        plan = await team.ask("planner", [query, analysis, *memory], plans, random_plan)
        command = await team.ask("executor", [plan], team.lookups, teach(plan), with_tools=True)
        memory.append(await team.run(command))
        if env.done:
            return
        if (
            turn == turns
            or await team.ask("verifier", [query, *memory], ("continue", "stop"), verdict) == "stop"
        ):
            break
    await team.answer("generator", [query, *memory])
