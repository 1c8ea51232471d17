"""Stored episodes in place of an environment: any log, or a file of preferences."""

import itertools
import json
import logging
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import lru_cache
from pathlib import Path
from typing import Annotated, Any

from pydantic import Field

from saltus import logs
from saltus.envs.contract import Observation, Outcome, Split
from saltus.envs.taskfiles import read_rows
from saltus.errors import SaltusError
from saltus.logs.fields import unpacked
from saltus.logs.formats.messages import turns_of
from saltus.logs.formats.turns import Turn, conversation
from saltus.logs.values import Malformed
from saltus.records import Episode, Task
from saltus.seeds import wide

CONTEXT = "context_steps"
"""In the metadata: how many of an episode's first steps are part of its prompt, and not to be learned."""
SIDES = {"chosen": 1.0, "rejected": 0.0}


class Replay:
    """Shows stored episodes again. Its expert does what was done.

    Playing them through the recipe's agent gives prompts just like those that the model will meet.
    """

    instant = True

    def __init__(self, episodes: Sequence[Episode], thoughts: bool = False) -> None:
        self.episodes, self.thoughts = episodes, thoughts
        self.tools: Sequence[Mapping[str, Any]] | None = None

    def reset(self, task: Task, seed: int) -> Observation:
        episode = self.episodes[task.data["index"]]
        self.instructions, self.steps, self.success = episode.system, list(episode.steps), episode.success
        self.last = Observation(episode.final_observation or "", state=episode.final_state)
        return self._look()

    def expert(self) -> str:
        step = self.steps[0]
        return (
            f"<think>{step.thought}</think>\n\n{step.action}"
            if self.thoughts and step.thought
            else step.action
        )

    def step(self, action: str) -> Outcome:
        step = self.steps.pop(0)
        return Outcome(self._look(), step.reward, not self.steps, success=self.success, valid=step.valid)

    def _look(self) -> Observation:
        if not self.steps:
            return self.last
        step = self.steps[0]
        self.tools = self.tools if step.tools is None else step.tools
        return Observation(step.observation, state=step.state, tools=self.tools)


class Log(Replay):
    """A share of its tasks is `held_out`, to validate and test. `options` are `saltus.logs.read`'s."""

    def __init__(
        self,
        file: Path,
        options: dict[str, Any] | None = None,
        thoughts: bool = False,
        held_out: Annotated[float, Field(gt=0, lt=1)] = 0.1,
    ) -> None:
        super().__init__(read_stored(file, options), thoughts)
        self.held_out = held_out

    def tasks(self, split: Split) -> list[Task]:
        members: dict[str, list[int]] = {}
        for index, episode in enumerate(self.episodes):
            members.setdefault(episode.task_id, []).append(index)
        if len(members) < 2:
            raise SaltusError("the log has one task, and one must be held out; try env.options.task_field")
        names, held = (
            sorted(members, key=wide),
            min(len(members) - 1, max(1, round(self.held_out * len(members)))),
        )
        own = {"test": names[:held:2], "validation": names[1:held:2], "train": names[held:]}[split]
        return [Task(name, {"index": members[name][0], "members": members[name]}) for name in own]


def read_stored(file: Path, options: Mapping[str, Any] | None) -> Sequence[Episode]:
    if not file.exists():
        raise SaltusError(f"there is no log at {file}")
    return _read(
        file, json.dumps(options or {}), max(own.stat().st_mtime_ns for own in [file, *file.glob("*")])
    )


@lru_cache(maxsize=2)
def _read(file: Path, options: str, changed: int) -> Sequence[Episode]:
    holds_preferences = False
    with suppress(SaltusError, StopIteration):
        holds_preferences = not next(read_rows(file, dict))[1].keys().isdisjoint(SIDES)
    episodes = _preferences(file) if holds_preferences else logs.read(file, **json.loads(options))
    usable = [episode for episode in episodes if episode.steps and not episode.broken]
    if not usable:
        raise SaltusError(f"{file} has no episode with a step in it")
    if left := len(episodes) - len(usable):
        logging.getLogger("saltus").warning(
            "leaving out %d episodes of %s that broke or have no step", left, file
        )
    return usable


def _preferences(file: Path) -> list[Episode]:
    episodes = []
    for number, (_, _, sides) in enumerate(read_rows(file, _sides), 1):
        for side, episode in sides.items():
            episodes.append(replace(episode, id=f"{number} {side}", group=str(number)))
    return episodes


def _sides(row: Mapping[str, Any]) -> dict[str, Episode]:
    """With no prompt, it is what the two conversations open with."""
    prompt = _turns(row["prompt"], "user") if row.get("prompt") else []
    chosen, rejected = (_turns(row[side], "assistant") for side in SIDES)
    if prompt and chosen[0].role != "assistant":  # Each side repeats the prompt.
        prompt = []
    shared = sum(
        1 for _ in itertools.takewhile(lambda pair: pair[0] == pair[1], zip(chosen, rejected, strict=False))
    )
    opening = [Turn("system", str(row["system"]))] if row.get("system") else []
    context = sum(turn.role == "assistant" for turn in [*prompt, *chosen[:shared]])
    task = f"{wide([*opening, *prompt, *chosen[:shared]]):016x}"
    if not prompt and not shared:
        raise ValueError("it has no prompt, and chosen and rejected do not open alike")
    episodes = {}
    for (side, reward), turns in zip(SIDES.items(), (chosen, rejected), strict=True):
        episode = conversation([*opening, *prompt, *turns])
        if len(episode.steps) <= context:
            raise ValueError(f"{side} has no reply of its own")
        steps = [replace(step, reward=0.0, actor=None) for step in episode.steps]
        steps[0] = replace(steps[0], tools=tuple(unpacked(row.get("tools")) or ()) or None)
        steps[-1] = replace(steps[-1], reward=reward)
        episodes[side] = replace(
            episode, task_id=task, steps=tuple(steps), success=bool(reward), metadata={CONTEXT: context}
        )
    return episodes


def _turns(value: Any, role: Any) -> list[Turn]:
    listed = unpacked(value)
    try:
        if isinstance(listed, list) and listed and all(isinstance(message, dict) for message in listed):
            return turns_of(listed)
    except Malformed as fault:
        raise ValueError(str(fault)) from None
    if isinstance(value, str | int | float):
        return [Turn(role, str(value))]
    raise ValueError(f"a prompt, chosen or rejected is text or a list of messages, not {value!r:.60}")


def log_of(make_env: Callable[[], Any]) -> Log | None:
    """An instance, if that is what it makes."""
    return make_env() if getattr(make_env, "func", None) is Log else None
