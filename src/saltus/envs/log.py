"""Stored episodes in place of an environment: any log, or a file of preferences."""

import itertools
import json
import logging
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import fields, replace
from functools import lru_cache
from pathlib import Path
from typing import Annotated, Any

from pydantic import Field

from saltus import logs
from saltus.envs.contract import Observation, Outcome, Split
from saltus.errors import SaltusError, unknown
from saltus.logs.containers import records
from saltus.logs.fields import unpacked
from saltus.logs.formats.messages import turns_of
from saltus.logs.formats.turns import Utterance, conversation
from saltus.logs.inputs import Input
from saltus.logs.options import Options
from saltus.logs.scan import SCRIPT, Record, Scan
from saltus.logs.values import Malformed
from saltus.records import Episode, Task
from saltus.seeds import wide
from saltus.toolcalls import ToolCall, read_calls, read_results, write_results

CONTEXT = "context_steps"
"""In the metadata: how many of an episode's first steps are part of its prompt, and not to be learned."""
SIDES = {"chosen": 1.0, "rejected": 0.0}
Schemas = tuple[Mapping[str, Any], ...] | None
TYPES = {bool: "boolean", int: "integer", float: "number", list: "array", dict: "object"}
SPEAKER = re.compile(r"(?:^|\n\n)(Human|Assistant): ?")

log = logging.getLogger("saltus")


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
        return Outcome(
            self._look(len(read_calls(action))),
            step.reward,
            not self.steps,
            success=self.success,
            valid=step.valid,
        )

    def _look(self, calls: int = 0) -> Observation:
        if not self.steps:
            return self.last
        step = self.steps[0]
        self.tools = self.tools if step.tools is None else step.tools
        actor = None if step.actor == SCRIPT else step.actor  # A script speaks on the agent's own side.
        seen = step.observation
        # Other programs' logs are read with the results of a turn's calls one under another.
        if (
            calls > 1
            and isinstance(seen, str)
            and not read_results(seen)[0]
            and seen.count("\n") == calls - 1
        ):
            seen = write_results(seen.split("\n"))
        return Observation(seen, state=step.state, tools=self.tools, actor=actor)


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
    for key in (options or {}).keys() - (known := {field.name for field in fields(Options)}):
        raise unknown("option for reading a log", key, known)
    return _read(
        file, json.dumps(options or {}), max(own.stat().st_mtime_ns for own in [file, *file.glob("*")])
    )


@lru_cache(maxsize=2)
def _read(file: Path, options: str, changed: int) -> Sequence[Episode]:
    holds_preferences = False
    with suppress(SaltusError, StopIteration, AttributeError):
        holds_preferences = not next(_rows(file)).value.keys().isdisjoint(SIDES)
    if holds_preferences and json.loads(options):
        raise SaltusError(f"{file} holds preferences, which take no options for reading")
    episodes = _preferences(file) if holds_preferences else logs.read(file, **json.loads(options))
    usable = [episode for episode in episodes if episode.steps and not episode.broken]
    if not usable:
        raise SaltusError(f"{file} has no episode with a step in it")
    if left := len(episodes) - len(usable):
        log.warning("leaving out %d episodes of %s that broke or have no step", left, file)
    return _with_tools(usable, file)


def _with_tools(episodes: list[Episode], file: Path) -> list[Episode]:
    """Only where tools are on offer are calls and results written as the chat template writes them."""
    bare = {
        at: e for at, e in enumerate(episodes) if not e.tokenizer and not any(step.tools for step in e.steps)
    }
    listed = {}
    with suppress(SaltusError):
        listed = {row.number: _schemas(row.value) for row in _rows(file)} if bare and file.is_file() else {}
    given = {at: listed.get(episode.metadata.get("source", {}).get("record")) for at, episode in bare.items()}
    calls = [
        call for at in bare if not given[at] for step in bare[at].steps for call in read_calls(step.action)
    ]
    if made_up := _made_up(calls):
        log.warning("%s has tool calls but no schemas, so these are made up from the calls", file)
    for at, episode in bare.items():
        first, *later = episode.steps
        episodes[at] = replace(episode, steps=(replace(first, tools=given[at] or made_up), *later))
    return episodes


def _schemas(row: Any) -> Schemas:
    tools = unpacked(row.get("tools")) if isinstance(row, Mapping) else None
    usable = isinstance(tools, list) and tools and all(isinstance(tool, dict) for tool in tools)
    return tuple(tools or ()) if usable else None


def _made_up(calls: Sequence[ToolCall]) -> Schemas:
    found: dict[str, dict[str, Any]] = {call.name: {} for call in calls}
    for name, arguments in calls:
        for key, value in arguments.items() if isinstance(arguments, dict) else ():
            found[name][key] = {"type": TYPES.get(type(value), "string"), "description": ""}
    functions = (
        {"name": name, "description": "", "parameters": {"type": "object", "properties": own}}
        for name, own in sorted(found.items())
    )
    return tuple({"type": "function", "function": own} for own in functions) or None


def _rows(file: Path) -> Iterator[Record]:
    # The options only name the columns by which the header of a CSV file is found.
    scan = Scan(Options(action_field="chosen", messages_field="rejected"), {file})
    yield from records(Input(file), scan, lambda _: False)
    for warning in scan.warnings:
        log.warning("%s", warning)


def _preferences(file: Path) -> list[Episode]:
    rows = []
    for row in _rows(file):
        try:
            rows.append((row.place, _sides(row.value)))
        except ValueError as fault:
            raise SaltusError(f"{row.place}: {fault}") from None
    if alike := [place for place, sides in rows if not sides]:
        log.warning("leaving out %d rows whose chosen and rejected are alike, from %s", len(alike), alike[0])
    return [
        replace(episode, id=f"{number} {side}", group=str(number))
        for number, (_, sides) in enumerate(rows, 1)
        for side, episode in sides.items()
    ]


def _sides(row: Mapping[str, Any]) -> dict[str, Episode]:
    """With no prompt, it is what the two conversations open with."""
    if not isinstance(row, Mapping) or not row.keys() >= SIDES.keys():
        raise ValueError('a row of preferences needs both "chosen" and "rejected"')
    prompt = _turns(row["prompt"], "user") if row.get("prompt") else []
    chosen, rejected = (_turns(row[side], "assistant") for side in SIDES)
    if chosen == rejected:
        return {}
    if not prompt and all(isinstance(row[side], str) for side in SIDES) and len(chosen) == len(rejected) == 1:
        chosen, rejected = _parted(row["chosen"], row["rejected"])
    if chosen[0].role in ("system", "user"):  # Each side repeats the prompt.
        prompt = []
    shared = len(_common(chosen, rejected))
    opening = [Utterance("system", str(row["system"]))] if row.get("system") else []
    context = sum(turn.role == "assistant" for turn in [*prompt, *chosen[:shared]])
    task = f"{wide([*opening, *prompt, *chosen[:shared]]):016x}"
    if not prompt and not shared:
        raise ValueError('it has no field "prompt", and chosen and rejected do not open alike')
    episodes = {}
    for (side, reward), turns in zip(SIDES.items(), (chosen, rejected), strict=True):
        episode = conversation([*opening, *prompt, *turns])
        if len(episode.steps) <= context:
            raise ValueError(f"{side} has no reply of its own")
        steps = [replace(step, reward=0.0, actor=None) for step in episode.steps]
        steps[0] = replace(steps[0], tools=_schemas(row))
        steps[-1] = replace(steps[-1], reward=reward)
        episodes[side] = replace(
            episode, task_id=task, steps=tuple(steps), success=bool(reward), metadata={CONTEXT: context}
        )
    return episodes


def _common(ours: Sequence[Any], theirs: Sequence[Any]) -> list[Any]:
    alike = itertools.takewhile(lambda pair: pair[0] == pair[1], zip(ours, theirs, strict=False))
    return [item for item, _ in alike]


def _parted(*texts: str) -> list[list[Utterance]]:
    """Texts that hold their prompt: transcripts of "Human:" and "Assistant:", or else their common words."""
    if all(SPEAKER.match(text) for text in texts):
        said = (SPEAKER.split(text) for text in texts)
        return [
            [
                Utterance("user" if who == "Human" else "assistant", words)
                for who, words in zip(own[1::2], own[2::2], strict=True)
            ]
            for own in said
        ]
    prompt = " ".join(_common(*(text.split(" ")[:-1] for text in texts)))
    opening = [Utterance("user", prompt)] if prompt.strip() else []
    return [[*opening, Utterance("assistant", text[len(prompt) :])] for text in texts]


def _turns(value: Any, role: Any) -> list[Utterance]:
    listed = unpacked(value)
    try:
        # A reply may itself be a list in JSON.
        if isinstance(listed, list) and listed and all(map(_is_message, listed)):
            return turns_of(listed)
    except Malformed as fault:
        raise ValueError(str(fault)) from None
    if isinstance(value, str | int | float):
        return [Utterance(role, str(value))]
    raise ValueError(f"a prompt, chosen or rejected is text or a list of messages, not {value!r:.60}")


def _is_message(value: Any) -> bool:
    return isinstance(value, dict) and not value.keys().isdisjoint(("role", "from"))


def log_of(make_env: Callable[[], Any]) -> Log | None:
    """An instance, if that is what it makes."""
    return make_env() if getattr(make_env, "func", None) is Log else None
