"""JADE's team: a planner that chooses which executors work in each round."""

from functools import partial
from typing import Annotated, Literal, get_args

from pydantic import Field, PositiveInt

from saltus.declarations import declare
from saltus.recipe.roles import requires_roles
from saltus.records import Content, as_text
from saltus.rollout.game import Game
from saltus.rollout.policy import Policy
from saltus.rollout.roles import Prompts, Roles, saying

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
    """In each round the planner picks one of the workflows `offered`, or has the question answered."""
    cast = Roles(env, model, PROMPTS | (prompts or {}), answer)
    query, notes = env.observation.content, list[Content]()

    def planning(action: str) -> str:
        return "answer" if cast.is_answer(action) else cast.draw.choice(offered)

    def searching(action: str) -> str | None:
        return None if cast.is_answer(action) else action

    for _ in range(rounds):
        workflow = (await cast.ask("planner", [query, *notes], [*offered, "answer"], planning)).split()
        if workflow == ["answer"]:
            break
        wanted = [query, *notes]
        if "rewrite" in workflow:
            wanted = [await cast.ask("rewriter", wanted, lesson=saying(as_text(query)))]
        found = await cast.run(await cast.ask("searcher", wanted, cast.tools, searching, acts=True))
        if env.done:
            return
        if "select" not in workflow or (
            await cast.ask("selector", [query, found], ("keep", "drop"), saying("keep")) != "drop"
        ):
            notes.append(found)
    await cast.answer("answerer", [query, *notes])
