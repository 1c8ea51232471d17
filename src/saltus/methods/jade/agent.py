"""JADE's team: a planner that chooses which executors work in each round."""

from functools import partial
from typing import Annotated, Literal, get_args

from pydantic import Field, PositiveInt

from saltus.declarations import declare
from saltus.recipe.roles import requires_roles
from saltus.records import Content, as_text
from saltus.rollout.game import Game
from saltus.rollout.policy import Policy
from saltus.rollout.roles import Prompts, Team, teach

Workflow = Literal["search", "search select", "rewrite search", "rewrite search select"]
PROMPTS = {
    "planner": "Choose the steps of the next round, or say answer if the notes are enough.",
    "rewriter": "Write the question that is still open.",
    "searcher": "Write the one command that looks it up.",
    "selector": "Say keep if the result helps with the question, or else drop.",
    "answerer": "Answer from the notes.",
}


@declare(check=partial(requires_roles, PROMPTS))
async def workflows(
    env: Game,
    model: Policy,
    rounds: PositiveInt = 3,
    offered: Annotated[tuple[Workflow, ...], Field(min_length=1)] = get_args(Workflow),
    answer: str = "answer",
    prompts: Prompts = None,
) -> None:
    """In each of up to `rounds` rounds, a planner picks a workflow from `offered`, or calls the answerer.

    Where the environment lists choices, those that start with `answer` are final answers, and the searcher
    picks among the others. `prompts` replaces the system prompts of some roles.
    """
    team = Team(env, model, PROMPTS | (prompts or {}), answer)
    query, notes = env.observation.content, list[Content]()

    def random_workflow(action: str) -> str:
        return "answer" if team.is_answer(action) else team.rng.choice(offered)

    def lookup(action: str) -> str | None:
        return None if team.is_answer(action) else action

    for _ in range(rounds):
        workflow = (await team.ask("planner", [query, *notes], [*offered, "answer"], random_workflow)).split()
        if workflow == ["answer"]:
            break
        question = [query, *notes]
        if "rewrite" in workflow:
            question = [await team.ask("rewriter", question, lesson=teach(as_text(query)))]
        result = await team.run(await team.ask("searcher", question, team.lookups, lookup, with_tools=True))
        if env.done:
            return
        if "select" not in workflow or (
            await team.ask("selector", [query, result], ("keep", "drop"), teach("keep")) != "drop"
        ):
            notes.append(result)
    await team.answer("answerer", [query, *notes])
