"""Keys decide what counts as the same state or action. Each rewrites a group before a method sees it."""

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


def _rewritten(episode: Episode, seen: Callable[[str], str], done: Callable[[str], str]) -> Episode:
    """With new text for observations and actions. State keys would hide the former, so they go."""

    def content(parts: Content) -> Content:
        if isinstance(parts, str):
            return seen(parts)
        return tuple(seen(part) if isinstance(part, str) else part for part in parts)

    steps = (
        replace(s, observation=content(s.observation), action=done(s.action), state=None)
        for s in episode.steps
    )
    last = episode.final_observation
    return replace(episode, steps=tuple(steps), final_observation=last and content(last), final_state=None)


def observation(group: list[Episode]) -> list[Episode]:
    """Match states by what the agent saw, and ignore the environment's own keys."""
    return [_rewritten(episode, str, str) for episode in group]


def tools(group: list[Episode]) -> list[Episode]:
    """Skip the turns that call no tool. A state is then the last tool's result, whatever was said since."""

    def rewrite(episode: Episode) -> Episode:
        results = [(step.observation, step.state) for step in episode.steps[1:]]
        steps, (seen, state) = [], ("", None)
        for step, result in zip(
            episode.steps, [*results, (episode.final_observation, episode.final_state)], strict=True
        ):
            steps.append(replace(step, observation=seen, state=state) if read_calls(step.action) else SKIPPED)
            if steps[-1] is not SKIPPED:
                seen, state = result  # type: ignore[assignment]
        return replace(episode, steps=tuple(steps), final_observation=seen, final_state=state)

    return list(map(rewrite, group))


def arguments(group: list[Episode]) -> list[Episode]:
    """Match tool calls whatever their order and that of their arguments, their case and their spacing."""

    def canonical(step: Step) -> Step:
        calls = [ToolCall(name, _plain(given)) for name, given in read_calls(step.action)]
        lines = sorted(write_calls(calls, sort_keys=True).split("\n"))
        return replace(step, action="\n".join(lines)) if calls else step

    return [replace(episode, steps=tuple(map(canonical, episode.steps))) for episode in group]


def _plain(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _plain(item) for key, item in value.items() if item is not None}
    if isinstance(value, list):
        return list(map(_plain, value))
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
        """The names of tools and of arguments stay."""
        calls = [ToolCall(name, mask_values(given)) for name, given in read_calls(action)]
        return write_calls(calls) or mask(action)

    return [_rewritten(episode, mask, mask_action) for episode in group]


def embeddings(
    group: list[Episode], similarity: Fraction = 0.9, encoder: str | Encoder = ENCODER
) -> list[Episode]:
    """Replace each observation, and each action that is no tool call, by the first that is like it."""

    def founders(found: list[Any]) -> Callable[[str], str]:
        texts = list(dict.fromkeys(text for text in found if isinstance(text, str)))
        sets = match(texts, by_cosine(texts, load_encoder(encoder), similarity) if texts else None)
        first: dict[int, str] = {}
        replaced = {text: first.setdefault(number, text) for text, number in zip(texts, sets, strict=True)}
        return lambda text: replaced.get(text, text)

    seen = founders(
        [x for e in group for x in (*(step.observation for step in e.steps), e.final_observation)]
    )
    said = founders([step.action for e in group for step in e.steps if not read_calls(step.action)])
    return [_rewritten(episode, seen, said) for episode in group]


KEYS: dict[str, Part] = {key.__name__: key for key in (observation, tools, arguments, masks, embeddings)}
