"""Records which speaker wrote each part of an observation.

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
"""This metadata key says that a reply such as `print(1)` is plain text, and not a tool call."""

Role = Literal["system", "user", "tool", "assistant", "calls"]
"""`assistant` and `calls` are the text and the tool calls of an assistant turn that is only context."""


class Turn(NamedTuple):
    role: Role
    content: Content


def with_turns(episode: Episode, step_turns: Sequence[Sequence[Turn]]) -> Episode:
    """Set each step's observation to its turns in `step_turns`, and record their spans if needed."""
    steps = (
        replace(step, observation=joined(turn.content for turn in turns))
        for step, turns in zip(episode.steps, step_turns, strict=True)
    )
    episode = replace(episode, steps=tuple(steps))
    spans = {
        str(index): _spans(as_text(episode.steps[index].observation), turns)
        for index, turns in enumerate(step_turns)
        if list(turns) != default_turns(episode, index)
    }
    metadata = {key: value for key, value in episode.metadata.items() if key != SPEAKERS}
    return replace(episode, metadata=metadata | ({SPEAKERS: spans} if spans else {}))


def stated_turns(episode: Episode, index: int) -> list[Turn] | None:
    """Return the turns that the metadata records for a step's observation, or None for the default."""
    content, table = episode.steps[index].observation, episode.metadata.get(SPEAKERS, {})
    if isinstance(table, dict) and str(index) not in table:
        return None if content or index or episode.tokenizer else []  # The assistant speaks first.
    spans = table[str(index)] if isinstance(table, dict) else None
    if not (isinstance(spans, list) and all(map(_is_span, spans))):
        raise expected("a speaker, start and end for each part", table).within(f"metadata.{SPEAKERS}")
    return [Turn(role, _between(content, start, end)) for role, start, end in spans]


def default_turns(episode: Episode, index: int) -> list[Turn]:
    """Split an observation in the default way: a result for each call, and the rest from the user."""
    content = episode.steps[index].observation
    if not index:
        return [Turn("user", content)] if content or episode.tokenizer else []
    if not (calls := _calls(episode, episode.steps[index - 1])):
        return [Turn("user", content)]
    text = as_text(content)
    results, rest = read_results(text)
    if len(results) != len(calls):
        return [Turn("tool", content)]
    user_turns = [Turn("user", _between(content, len(text) - len(rest), len(text)))] if rest.strip() else []
    return [*(Turn("tool", result) for result in results), *user_turns]


def turns_in(episode: Episode, index: int) -> list[Turn]:
    stated = stated_turns(episode, index)
    return default_turns(episode, index) if stated is None else stated


def as_context(episode: Episode, left_out: Sequence[bool]) -> Episode:
    """Merge each step that is `left_out` into the next observation. The total reward is unchanged."""
    if not any(left_out):
        return episode
    kept: list[Step] = []
    step_turns: list[list[Turn]] = []
    pending: list[Turn] = []
    tools, early_reward = None, 0.0
    for index, step in enumerate(episode.steps):
        pending += turns_in(episode, index)
        tools = tools if step.tools is None else step.tools
        if not left_out[index]:
            kept.append(_add_reward(replace(step, tools=tools), early_reward))
            step_turns.append(pending)
            pending, tools, early_reward = [], None, 0.0
            continue
        is_calls = _calls(episode, step) and not episode.metadata.get(TEXT_REPLIES)
        pending.append(Turn("calls" if is_calls else "assistant", step.action))
        if kept:
            kept[-1] = _add_reward(kept[-1], step.reward or 0)
        else:
            early_reward += step.reward or 0
    if pending:
        final = joined([*(turn.content for turn in pending), episode.final_observation or ""])
        episode = replace(episode, final_observation=final)
    return with_turns(replace(episode, steps=tuple(kept)), step_turns)


def _add_reward(step: Step, more: float) -> Step:
    return step if step.reward is None else replace(step, reward=step.reward + more)


def _calls(episode: Episode, step: Step) -> Sequence[object]:
    """Parse a step's tool calls. A model that was offered no tools made none, whatever it wrote."""
    had_none = episode.tokenizer and not any(other.tools for other in episode.steps)
    return () if had_none else read_calls(step.action)


def _spans(text: str, turns: Sequence[Turn]) -> list[list[Any]]:
    spans, end = [], 0
    for role, content in turns:
        part = as_text(content)
        start = text.index(part, end)
        end = start + len(part)
        spans.append([role, start, end])
    return spans


def _is_span(span: Any) -> bool:
    return isinstance(span, list) and list(map(type, span)) == [str, int, int] and span[0] in get_args(Role)


def _between(content: Content, start: int, end: int) -> Content:
    """Slice content by character offsets in its `as_text`, keeping its images."""
    images = {as_text((image,)): image for image in images_in(content)}
    parts = re.split(r"(<image [0-9a-f]{64}>)", as_text(content)[start:end])
    return joined([tuple(images.get(part, part) for part in parts if part)])
