"""MATPO's team: a planner that hands sub-tasks to workers, each of which has a fresh context."""

from functools import partial

from pydantic import NonNegativeInt, PositiveInt

from saltus.declarations import declare
from saltus.recipe.roles import requires_roles
from saltus.records import Content, as_text, joined
from saltus.rollout.game import Game
from saltus.rollout.policy import Policy
from saltus.rollout.roles import Prompts, Team, teach

DONE, REPORT = "done", "Report what you found."
PROMPTS = {
    "planner": "Answer if the reports allow it, or else give a worker something to look up.",
    "worker": f"Carry out the sub-task, one command at a time, and then say {DONE}.",
}
HOW_TO_ANSWER = ' Only a reply that starts with "{}" is taken as your final answer.'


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
    """A planner sets up to `subtasks` sub-tasks, and a worker plays up to `worker_turns` commands for each.

    A planner's reply that starts with `answer` goes to the environment, and any other is a sub-task. It is
    one of the environment's choices, if there are any, unless `free_text`. The planner sees only the workers'
    reports, of up to `report_tokens`; with 0, a report is the worker's last result.
    """
    defaults = dict(PROMPTS)
    if not env.observation.choices:  # Nothing else would tell the planner how its replies are read.
        defaults["planner"] += HOW_TO_ANSWER.format(answer)
    team = Team(env, model, defaults | (prompts or {}), answer)
    query, reports = env.observation.content, list[Content]()
    for _ in range(subtasks):
        plan = await team.ask("planner", [query, *reports], None if free_text else env.observation.choices)
        if team.is_answer(plan):
            await env.step(plan)
            return
        notes = await _work(team, query, plan, worker_turns)
        if env.done:
            return
        report = env.observation.content
        if report_tokens:
            lines = [query, plan, *notes, REPORT]
            report = await team.ask("worker", lines, lesson=teach(as_text(report)), max_tokens=report_tokens)
        reports.append(joined([f"{plan}:", report], " "))
    await team.answer("planner", [query, *reports])


async def _work(team: Team, query: Content, subtask: str, turns: int) -> list[Content]:
    """Have a worker play at least one command, and return its commands with their results."""
    notes: list[Content] = []
    while len(notes) < turns and not team.env.done:
        choices = [*team.lookups, DONE] if team.lookups and notes else team.lookups
        lesson = teach(DONE if notes else subtask)
        command = await team.ask("worker", [query, subtask, *notes], choices, lesson, with_tools=True)
        if notes and command.lower().rstrip(".!") == DONE:
            break
        notes.append(await team.run(command))
    return notes
