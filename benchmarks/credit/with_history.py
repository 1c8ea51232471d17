"""ALFWorld with the last commands after the notes. Whole turns of history would take far more tokens."""

from dataclasses import replace

from saltus import Task
from saltus.envs import Observation, Outcome
from saltus.envs.adapters.alfworld import ALFWorld

HISTORY = 2


class WithHistory(ALFWorld):
    def reset(self, task: Task, seed: int) -> Observation:
        self.commands: list[str] = []
        return super().reset(task, seed)

    def step(self, action: str) -> Outcome:
        self.commands.append(action)
        return super().step(action)

    def _observe(self, text: str) -> Observation:
        observation = super()._observe(text)
        history = ", ".join(self.commands[-HISTORY:]) or "nothing"
        return replace(observation, content=f"{observation.content}\nDid: {history}")
