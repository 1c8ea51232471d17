"""A help desk with one tool: call it, ask for what is missing first, or decline."""

import itertools

from saltus.envs.contract import Observation, Outcome, Split
from saltus.envs.generated import PEOPLE, THINGS, in_split
from saltus.records import Task
from saltus.toolcalls import ToolCall, write_calls

ASK, DECLINE = "Could you tell me more?", "I cannot help with that."
SCHEMA = {"type": "object", "properties": {"thing": {"type": "string"}}, "required": ["thing"]}
TOOL = {"type": "function", "function": {"name": "order", "description": "Orders it.", "parameters": SCHEMA}}
ORDERS = {thing: write_calls([ToolCall("order", {"thing": thing})]) for thing in THINGS[:2]}
REQUESTS = {"whole": "Order the {}.", "vague": "Order something.", "other": "Mend the {}."}


class Desk:
    """The reward is 1 for the right sequence of actions, and any other action ends the episode."""

    version = "1"
    instant = True

    def tasks(self, split: Split) -> list[Task]:
        return in_split(
            (Task(" ".join(parts)) for parts in itertools.product(PEOPLE, REQUESTS, ORDERS)), split
        )

    def reset(self, task: Task, seed: int) -> Observation:
        who, kind, self.thing = task.id.split()
        self.order = ORDERS[self.thing]
        self.flow = {"whole": [self.order], "vague": [ASK, self.order], "other": [DECLINE]}[kind]
        return self._look(f"I am {who}. {REQUESTS[kind].format(self.thing)}")

    def step(self, action: str) -> Outcome:
        if action.strip() != self.flow.pop(0):
            return Outcome("No.", terminated=True)
        if self.flow:
            return Outcome(self._look(f"The {self.thing}."))
        return Outcome("Thanks.", 1.0, terminated=True)

    def expert(self) -> str:
        return self.flow[0]

    def _look(self, text: str) -> Observation:
        return Observation(text, (*ORDERS.values(), ASK, DECLINE), tools=[TOOL])
