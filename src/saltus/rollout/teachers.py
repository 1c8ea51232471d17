"""Players that stand in for the model during a warm-up, so that there is something to imitate."""

import random

from saltus.engine.tool_syntax import Tools
from saltus.envs import Observation, Outcome
from saltus.records import Episode, Task
from saltus.rollout.game import Game
from saltus.rollout.policy import Teacher


async def random_play(game: Game, seed: int) -> str:
    if not game.observation.choices:
        game.abort("error", 'warmup.teacher = "random" needs an environment whose observations have choices')
    return random.Random(seed).choice(game.observation.choices)


async def expert_play(game: Game, seed: int) -> str:
    if not game.host.has("expert"):
        game.abort("error", 'warmup.teacher = "expert" needs an environment with an expert() method')
    return await game.ask(str, "expert")


TEACHERS: dict[str, Teacher] = {"random": random_play, "expert": expert_play}


class Replay:
    """An environment that shows stored episodes again, and whose expert does what was done.

    Playing them through the recipe's agent gives prompts just like those that the model will meet.
    """

    def __init__(self, episodes: list[Episode]) -> None:
        self.episodes = episodes
        self.tools: Tools | None = None

    def reset(self, task: Task, seed: int) -> Observation:
        episode = self.episodes[task.data["index"]]
        self.instructions, self.steps, self.success = episode.system, list(episode.steps), episode.success
        self.last = Observation(episode.final_observation or "", state=episode.final_state)
        return self._look()

    def expert(self) -> str:
        return self.steps[0].action

    def step(self, action: str) -> Outcome:
        step = self.steps.pop(0)
        return Outcome(self._look(), step.reward, not self.steps, success=self.success, valid=step.valid)

    def _look(self) -> Observation:
        if not self.steps:
            return self.last
        step = self.steps[0]
        self.tools = self.tools if step.tools is None else step.tools
        return Observation(step.observation, state=step.state, tools=self.tools)
