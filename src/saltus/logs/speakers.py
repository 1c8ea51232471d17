"""Who said each part of an observation.

An observation is one text, so that credit can match it. Where it is more than the user's words, or than the
results of the calls before it, the episode's metadata gives the speaker, start and end of each part.
"""

import re
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, Literal, NamedTuple, get_args

from saltus.logs.values import expected
from saltus.records import Content, Episode, Step, as_text, images_in, joined
from saltus.toolcalls import read_calls, read_results

SPEAKERS = "observation_speakers"
TEXT_REPLIES = "replies_are_text"
"""In the metadata: a reply such as `print(1)` is what the model said, and no tool call."""

Role = Literal["system", "user", "tool", "assistant", "calls"]
"""The last two are a turn of the assistant that is only context: its words, or its tool calls."""


class Turn(NamedTuple):
    role: Role
    content: Content


def with_turns(episode: Episode, seen: Sequence[Sequence[Turn]]) -> Episode:
    """Each step's observation becomes the turns that `seen` has for it."""
    steps = (
        replace(step, observation=joined(turn.content for turn in turns))
        for step, turns in zip(episode.steps, seen, strict=True)
    )
    episode = replace(episode, steps=tuple(steps))
    spans = {
        str(at): _spans(as_text(episode.steps[at].observation), turns)
        for at, turns in enumerate(seen)
        if list(turns) != usual_turns(episode, at)
    }
    metadata = {key: value for key, value in episode.metadata.items() if key != SPEAKERS}
    return replace(episode, metadata=metadata | ({SPEAKERS: spans} if spans else {}))


def stated_turns(episode: Episode, at: int) -> list[Turn] | None:
    """The turns in a step's observation, or None if they are the usual ones."""
    content, table = episode.steps[at].observation, episode.metadata.get(SPEAKERS, {})
    if isinstance(table, dict) and str(at) not in table:
        return None if content or at or episode.tokenizer else []  # The assistant speaks first.
    if not (isinstance(table, dict) and isinstance(spans := table[str(at)], list) and all(map(_fits, spans))):
        raise expected("a speaker, start and end for each part", table).within(f"metadata.{SPEAKERS}")
    return [Turn(role, _between(content, start, end)) for role, start, end in spans]


def usual_turns(episode: Episode, at: int) -> list[Turn]:
    """What an environment means by an observation: a result for each call, and the rest from the user."""
    content = episode.steps[at].observation
    if not at:
        return [Turn("user", content)] if content or episode.tokenizer else []
    if not (calls := _calls(episode, episode.steps[at - 1])):
        return [Turn("user", content)]
    results, rest = read_results(text := as_text(content))
    if len(results) != len(calls):
        return [Turn("tool", content)]
    said = [Turn("user", _between(content, len(text) - len(rest), len(text)))] if rest.strip() else []
    return [*(Turn("tool", result) for result in results), *said]


def turns_in(episode: Episode, at: int) -> list[Turn]:
    return usual_turns(episode, at) if (stated := stated_turns(episode, at)) is None else stated


def as_context(episode: Episode, left_out: Sequence[bool]) -> Episode:
    """A step that is left out becomes part of what the next one saw. The episode's reward stays as it is."""
    if not any(left_out):
        return episode
    kept: list[Step] = []
    seen: list[list[Turn]] = []
    passed: list[Turn] = []
    tools, early_reward = None, 0.0
    for at, step in enumerate(episode.steps):
        passed += turns_in(episode, at)
        tools = tools if step.tools is None else step.tools
        if not left_out[at]:
            kept.append(_paid(replace(step, tools=tools), early_reward))
            seen.append(passed)
            passed, tools, early_reward = [], None, 0.0
            continue
        is_calls = _calls(episode, step) and not episode.metadata.get(TEXT_REPLIES)
        passed.append(Turn("calls" if is_calls else "assistant", step.action))
        if kept:
            kept[-1] = _paid(kept[-1], step.reward or 0)
        else:
            early_reward += step.reward or 0
    if passed:
        final = joined([*(turn.content for turn in passed), episode.final_observation or ""])
        episode = replace(episode, final_observation=final)
    return with_turns(replace(episode, steps=tuple(kept)), seen)


def _paid(step: Step, more: float) -> Step:
    return step if step.reward is None else replace(step, reward=step.reward + more)


def _calls(episode: Episode, step: Step) -> Sequence[object]:
    """A model that was offered no tools made no calls, whatever it wrote."""
    had_none = episode.tokenizer and not any(other.tools for other in episode.steps)
    return () if had_none else read_calls(step.action)


def _spans(text: str, turns: Sequence[Turn]) -> list[list[Any]]:
    spans, end = [], 0
    for role, content in turns:
        start = text.index(part := as_text(content), end)
        spans.append([role, start, end := start + len(part)])
    return spans


def _fits(span: Any) -> bool:
    return isinstance(span, list) and list(map(type, span)) == [str, int, int] and span[0] in get_args(Role)


def _between(content: Content, start: int, end: int) -> Content:
    """A slice by positions in `as_text`, with its images."""
    images = {as_text((image,)): image for image in images_in(content)}
    parts = re.split(r"(<image [0-9a-f]{64}>)", as_text(content)[start:end])
    return joined([tuple(images.get(part, part) for part in parts if part)])
