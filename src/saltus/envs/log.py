"""An environment that replays stored episodes, from any log or a file of preferences."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Annotated, Any

from pydantic import Field

from saltus.envs.contract import Observation, Outcome, Split
from saltus.logs.scan import SCRIPT
from saltus.logs.speakers import Turn, stated_turns
from saltus.logs.splits import Families
from saltus.logs.training import read_stored
from saltus.records import Episode, Task


@dataclass(frozen=True, slots=True)
class Recorded(Observation):
    """An observation whose log says who spoke each part of it."""

    turns: Sequence[Turn] = ()


class Replay:
    """Replays stored episodes. Its expert repeats the logged actions.

    Playing them through the recipe's agent gives prompts just like those that the model will meet.
    """

    instant = True

    def __init__(self, episodes: Sequence[Episode], thoughts: bool = False) -> None:
        self.episodes, self.thoughts = episodes, thoughts
        self.tools: Sequence[Mapping[str, Any]] | None = None

    def reset(self, task: Task, seed: int) -> Observation:
        self.episode, self.step_index = self.episodes[task.data["index"]], 0
        self.instructions, self.tools = self.episode.system, None
        return self._look()

    def expert(self) -> str:
        step = self.episode.steps[self.step_index]
        return (
            f"<think>{step.thought}</think>\n\n{step.action}"
            if self.thoughts and step.thought
            else step.action
        )

    def step(self, action: str) -> Outcome:
        step = self.episode.steps[self.step_index]
        self.step_index += 1
        is_last = self.step_index == len(self.episode.steps)
        return Outcome(self._look(), step.reward, is_last, success=self.episode.success, valid=step.valid)

    def _look(self) -> Observation:
        episode = self.episode
        if self.step_index == len(episode.steps):
            return Observation(episode.final_observation or "", state=episode.final_state)
        step = episode.steps[self.step_index]
        self.tools = self.tools if step.tools is None else step.tools
        actor = None if step.actor == SCRIPT else step.actor  # A script speaks on the agent's own side.
        if (turns := stated_turns(episode, self.step_index)) is None:
            return Observation(step.observation, state=step.state, tools=self.tools, actor=actor)
        return Recorded(step.observation, state=step.state, tools=self.tools, actor=actor, turns=turns)


class Log(Replay):
    """Replays a log, holding out about `held_out` of its tasks. `options` go to `saltus.logs.read`."""

    def __init__(
        self,
        file: Path,
        options: dict[str, Any] | None = None,
        thoughts: bool = False,
        held_out: Annotated[float, Field(gt=0, lt=1)] = 0.1,
    ) -> None:
        super().__init__(read_stored(file, options), thoughts)
        self.held_out = held_out

    @cached_property
    def families(self) -> Families:
        return Families(self.episodes)

    def tasks(self, split: Split) -> list[Task]:
        members: dict[str, list[int]] = {}
        for i in sorted(self.families.split(self.held_out)[split]):
            members.setdefault(self.episodes[i].task_id, []).append(i)
        return [Task(name, {"index": indices[0], "members": indices}) for name, indices in members.items()]


def log_of(make_env: Callable[[], Any]) -> Log | None:
    """Return an instance if `make_env` makes a `Log`, and otherwise None."""
    return make_env() if getattr(make_env, "func", None) is Log else None
