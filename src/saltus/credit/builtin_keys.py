"""The built-in state keys. Each rewrites a group, to loosen what counts as the same state or action."""

import re
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from saltus.credit.contract import Fraction
from saltus.credit.embeddings import ENCODER, Encoder, by_cosine, load_encoder
from saltus.credit.matching import match
from saltus.parts import Part
from saltus.records import Content, Episode, Step
from saltus.toolcalls import ToolCall, read_calls, write_calls

SKIPPED = Step("", "")
"""A key puts this in the place of a step that is to be left out of matching."""

MASKED = re.compile(
    r"""\b\d{4}-\d\d-\d\d[T ]\d\d:\d\d(:\d\d([.,]\d+)?)?(Z|[+-]\d\d:?\d\d)?  # a timestamp
    | \b\d\d:\d\d:\d\d\b
    | \b[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}\b  # a UUID
    | \b(?=[a-z_]{0,64}\d)\w{6,}\b  # six or more letters and digits, with at least one digit
    """,
    re.IGNORECASE | re.VERBOSE,
)


Rewrite = Callable[[str], str]


def _rewritten(episode: Episode, observations: Rewrite, actions: Rewrite) -> Episode:
    """Rewrite an episode's texts. The environment's `state` keys would override them, so they are dropped."""

    def content(parts: Content) -> Content:
        if isinstance(parts, str):
            return observations(parts)
        return tuple(observations(part) if isinstance(part, str) else part for part in parts)

    steps = (
        replace(step, observation=content(step.observation), action=actions(step.action), state=None)
        for step in episode.steps
    )
    last = episode.final_observation
    return replace(episode, steps=tuple(steps), final_observation=last and content(last), final_state=None)


def observation(group: list[Episode]) -> list[Episode]:
    """Match states by what the agent saw, and ignore the environment's own keys."""
    return [_rewritten(episode, str, str) for episode in group]


def tools(group: list[Episode]) -> list[Episode]:
    """Skip the turns that call no tool. A state is then the last tool's result, whatever was said since."""

    def rewrite(episode: Episode) -> Episode:
        results: list[tuple[Any, str | None]] = [(step.observation, step.state) for step in episode.steps[1:]]
        results.append((episode.final_observation, episode.final_state))
        steps, last_result, state = [], "", None
        for step, result in zip(episode.steps, results, strict=True):
            if read_calls(step.action):
                steps.append(replace(step, observation=last_result, state=state))
                last_result, state = result
            else:
                steps.append(SKIPPED)
        return replace(episode, steps=tuple(steps), final_observation=last_result, final_state=state)

    return list(map(rewrite, group))


def arguments(group: list[Episode]) -> list[Episode]:
    """Match tool calls whatever their order and that of their arguments, their case and their spacing."""

    def canonical(step: Step) -> Step:
        calls = [ToolCall(name, _canonical_value(values)) for name, values in read_calls(step.action)]
        lines = sorted(write_calls(calls, sort_keys=True).split("\n"))
        return replace(step, action="\n".join(lines)) if calls else step

    return [replace(episode, steps=tuple(map(canonical, episode.steps))) for episode in group]


def _canonical_value(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _canonical_value(item) for key, item in value.items() if item is not None}
    if isinstance(value, list):
        return list(map(_canonical_value, value))
    if isinstance(value, str) and "\n" not in value:  # In code and files, spacing and case matter.
        return " ".join(value.split()).casefold()
    return int(value) if isinstance(value, float) and value.is_integer() else value


def masks(group: list[Episode], pattern: re.Pattern[str] = MASKED) -> list[Episode]:
    """Ignore ids and timestamps, or what `pattern` matches, in observations and actions."""

    def mask(text: str) -> str:
        return pattern.sub("0", text)

    def mask_values(value: Any) -> Any:
        if isinstance(value, dict):
            return {name: mask_values(item) for name, item in value.items()}
        return list(map(mask_values, value)) if isinstance(value, list) else mask(str(value))

    def mask_action(action: str) -> str:
        """Mask an action, but not the names of tools and of their arguments."""
        calls = [ToolCall(name, mask_values(values)) for name, values in read_calls(action)]
        return write_calls(calls) or mask(action)

    return [_rewritten(episode, mask, mask_action) for episode in group]


def embeddings(
    group: list[Episode], similarity: Fraction = 0.9, encoder: str | Encoder = ENCODER
) -> list[Episode]:
    """Replace each observation, and each action that is no tool call, by the group's first similar one."""

    def to_representative(contents: list[Any]) -> Rewrite:
        texts = list(dict.fromkeys(text for text in contents if isinstance(text, str)))
        clusters = match(texts, by_cosine(texts, load_encoder(encoder), similarity) if texts else None)
        first: dict[int, str] = {}
        replaced = {text: first.setdefault(i, text) for text, i in zip(texts, clusters, strict=True)}
        return lambda text: replaced.get(text, text)

    observations = to_representative(
        [content for e in group for content in (*(step.observation for step in e.steps), e.final_observation)]
    )
    actions = to_representative([s.action for e in group for s in e.steps if not read_calls(s.action)])
    return [_rewritten(episode, observations, actions) for episode in group]


KEYS: dict[str, Part] = {key.__name__: key for key in (observation, tools, arguments, masks, embeddings)}
