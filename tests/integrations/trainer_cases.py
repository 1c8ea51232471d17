"""What the tests of both trainers share."""

import re
from pathlib import Path

from saltus import Task
from saltus.credit import Credit
from saltus.engine.models.tiny import tiny_tokenizer
from saltus.envs import Observation, Outcome

WAYS = ("left", "right", "wait here")


class Doors:
    """Three rooms, each with a sign that names the way on. A wrong door ends the episode."""

    instructions = "Follow the signs."
    instant = True

    def __init__(self, choices=True, broken=""):
        self.choices, self.broken = WAYS if choices else None, broken

    def tasks(self, split):
        routes = [[a, b, c] for a in WAYS[:2] for b in WAYS[:2] for c in WAYS[:2]]
        return [Task(f"{split}-{n}", {"route": route, "wing": split}) for n, route in enumerate(routes)]

    def reset(self, task, seed):
        self.route = task.data["route"]
        self.hall = "a long hall " * self.route.count("left")  # So that prompts differ in length.
        return self._look()

    def step(self, action):
        if action == self.broken != "":
            raise OSError("the door is stuck")
        if action != self.route[0]:
            return Outcome("lost", 0.0, terminated=True, success=False)
        self.route.pop(0)
        return Outcome(self._look(), 0.25) if self.route else Outcome("out", 1.0, terminated=True)

    def _look(self):
        return Observation(f"{self.hall}go {self.route[0]}", self.choices, state=str(len(self.route)))


def doors_tokenizer():
    return tiny_tokenizer(["Follow the signs.", "a long hall a long hall go left go right", "go", *WAYS])


def by_place(group):
    """Tells every step of every episode from the others."""
    return [[10 * episode.reward + at + 1 for at in range(len(episode.steps))] for episode in group]


def by_token(group):
    def counts(step):
        return list(range(1, 1 + sum(len(call.scored) for call in step.calls)))

    return [Credit([0] * len(e.steps), token_advantages=list(map(counts, e.steps))) for e in group]


def counting(episodes, context):
    context.state.setdefault("progress", []).append(context.progress)
    return [len(context.state["progress"])] * len(episodes)


def manual_blocks(section, language):
    docs = Path(__file__).parents[2] / "docs"
    page = "".join((docs / name).read_text("utf-8") for name in ("reference/trainers.md", "logs.md"))
    text = page.partition(f"\n## {section}\n")[2].partition("\n## ")[0].partition("\n# ")[0]
    return re.findall(rf"```{language}\n(.*?)```", text, re.DOTALL)
