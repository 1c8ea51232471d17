"""Questions that can only be answered by looking things up."""

import random
import re
from typing import Annotated, Any

from pydantic import Field

from saltus.envs.contract import Observation, Outcome, Split
from saltus.envs.generated import PEOPLE, THINGS, bare, drawn_tasks, in_split
from saltus.records import Task

ROOMS = ("attic", "garden", "hall", "kitchen", "office", "porch")
TASKS_DRAWN = 3000


class Quiz:
    """Say which room a thing is in. The facts differ in every task, and the right answer earns 1.

    With two `hops` the question names only the thing's owner. `found_reward` rewards the search that
    first shows the answer, if there is still time to give it.
    """

    version = "1"
    instant = True
    instructions = "Commands: search NAME, answer ROOM."

    def __init__(
        self,
        hops: Annotated[int, Field(ge=1, le=2)] = 2,
        things: Annotated[int, Field(ge=1, le=6)] = 3,
        rooms: Annotated[int, Field(ge=2, le=6)] = 4,
        max_steps: Annotated[int, Field(ge=2)] = 4,
        found_reward: Annotated[float, Field(ge=0)] = 0.0,
    ) -> None:
        self.hops, self.things, self.rooms = hops, things, ROOMS[:rooms]
        self.max_steps, self.found_reward = max_steps, found_reward

    def tasks(self, split: Split) -> list[Task]:
        return in_split(drawn_tasks(TASKS_DRAWN, _task, self.hops, self.things, self.rooms), split)

    def reset(self, task: Task, seed: int) -> Observation:
        facts = task.data["facts"]
        owner, thing, self.answer = facts[task.data["asked"]]
        self.pages = {thing: f"The {thing} is in the {room}." for _, thing, room in facts}
        if self.hops == 2:
            self.pages |= {owner: f"{owner} owns the {thing}." for owner, thing, _ in facts}
        self.trail = [owner, thing][-self.hops :]
        self.read: set[str] = set()
        self.steps = 0
        return self._look(f"Where is the {thing if self.hops == 1 else 'thing'} of {owner}?")

    def details(self) -> dict[str, Any]:
        return {"answer": self.answer}

    def step(self, action: str) -> Outcome:
        self.steps += 1
        verb, _, noun = re.sub(r":?\s+(the )?", " ", bare(action)).partition(" ")
        if verb == "answer":
            right = noun == self.answer
            observation = Observation("Right." if right else "Wrong.", state="right" if right else "wrong")
            return Outcome(observation, float(right), terminated=True, success=right)
        name = next((name for name in self.pages if verb == "search" and name.lower() == noun), None)
        reveals_answer = name == self.trail[-1] and name not in self.read and self.steps < self.max_steps
        self.read |= {name} if name else set()
        return Outcome(
            self._look(self.pages[name] if name else "Cannot do that."),
            self.found_reward * reveals_answer,
            truncated=self.steps >= self.max_steps,
            success=False,
            valid=name is not None,
        )

    def expert(self) -> str:
        unread = [name for name in self.trail if name not in self.read]
        return f"search {unread[0]}" if unread else f"answer {self.answer}"

    def _look(self, text: str) -> Observation:
        choices = [f"search {name}" for name in sorted(self.pages)]
        choices += [f"answer {room}" for room in self.rooms]
        return Observation(text, tuple(choices), state="read " + ",".join(sorted(self.read)))


def _task(rng: random.Random, hops: int, count: int, rooms: tuple[str, ...]) -> Task:
    """Sample a task. Its id holds all that can be seen, so that equal content has equal ids."""
    owners, things = rng.sample(PEOPLE, count), sorted(rng.sample(THINGS, count))
    facts = list(map(list, zip(owners, things, rng.choices(rooms, k=count), strict=True)))
    asked = rng.randrange(count)
    visible = (fact if hops == 2 or i == asked else fact[1:] for i, fact in enumerate(facts))
    return Task(f"{asked}:" + ",".join(map("-".join, visible)), {"facts": facts, "asked": asked})
