"""A planner that hands sub-tasks to workers, as in MATPO and M-GRPO."""

from functools import partial

from pydantic import NonNegativeInt, PositiveInt

from saltus.declarations import declare
from saltus.recipe.roles import requires_roles
from saltus.records import Content, as_text, joined
from saltus.rollout.game import Game
from saltus.rollout.policy import Policy
from saltus.rollout.roles import Prompts, Roles, saying

DONE, REPORT = "done", "Report what you found."
PROMPTS = {
    "planner": "Answer if the reports allow it, or else give a worker something to look up.",
    "worker": f"Carry out the sub-task, one command at a time, and then say {DONE}.",
}


@declare(check=partial(requires_roles, PROMPTS))
async def delegating(
    env: Game,
    model: Policy,
    subtasks: PositiveInt = 3,
    worker_turns: PositiveInt = 3,
    report_tokens: NonNegativeInt = 64,
    free_text: bool = False,
    answer: str = "answer",
    prompts: Prompts = None,
) -> None:
    """Whatever the planner says that is no answer is a sub-task, for a worker with a context of its own.

    The planner sees only the worker's report; with no `report_tokens`, that is its last result.
    """
    cast = Roles(env, model, PROMPTS | (prompts or {}), answer)
    query, reports = env.observation.content, list[Content]()
    for _ in range(subtasks):
        said = await cast.ask("planner", [query, *reports], None if free_text else env.observation.choices)
        if cast.is_answer(said):
            await env.step(said)
            return
        notes = await _work(cast, query, said, worker_turns)
        if env.done:
            return
        report = env.observation.content
        if report_tokens:
            lines = [query, said, *notes, REPORT]
            report = await cast.ask("worker", lines, lesson=saying(as_text(report)), tokens=report_tokens)
        reports.append(joined([f"{said}:", report], " "))
    await cast.answer("planner", [query, *reports])


async def _work(cast: Roles, query: Content, subtask: str, turns: int) -> list[Content]:
    """At least one command is played."""
    notes: list[Content] = []
    while len(notes) < turns and not cast.env.done:
        choices = [*tools, DONE] if (tools := cast.tools) and notes else tools
        lesson = saying(DONE if notes else subtask)
        command = await cast.ask("worker", [query, subtask, *notes], choices, lesson, acts=True)
        if notes and command == DONE:
            break
        notes.append(await cast.run(command))
    return notes
