"""From what was said, in order, to steps. Every conversational format ends here."""

import re
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Literal

from saltus.logs.scan import SCRIPT
from saltus.records import Content, Episode, Step, as_text, joined
from saltus.toolcalls import FAILURE, TOOL_ERROR, ToolCall, read_calls, write_calls

_REFUSAL = "Nothing happens"  # How text games answer an action that they cannot parse or allow.


@dataclass(frozen=True, slots=True)
class Utterance:
    role: Literal["system", "user", "tool", "assistant", "afterthought"]
    """The last is reasoning that no action followed."""
    content: Content = ""
    calls: tuple[ToolCall, ...] = ()
    reasoning: str = ""
    failed: bool = False
    """The log flags this result as an error."""
    actor: str | None = None


def conversation(turns: Iterable[Utterance]) -> Episode:
    """A step for each assistant turn. The episode has no task yet."""
    system: list[str] = []
    steps: list[Step] = []
    arrived: list[Content] = []
    for turn in turns:
        if turn.role == "assistant":
            is_greeting = not steps and not arrived and not turn.calls
            steps.append(_step(joined(arrived), turn, is_greeting))
            arrived = []
        elif turn.role == "afterthought":
            if steps and turn.content:
                steps[-1] = replace(steps[-1], thought=as_text(joined([steps[-1].thought, turn.content])))
        elif turn.role == "system" and not steps:
            system.append(as_text(turn.content))
        else:
            if steps and _is_failure(turn, steps[-1]):
                steps[-1] = replace(steps[-1], signals={TOOL_ERROR: 1})
            arrived.append(turn.content)
    final = joined(arrived) if arrived else None
    return Episode("", tuple(steps), final, system="\n".join(system) if system else None)


def with_refusals(episode: Episode) -> Episode:
    """Mark the actions that a text game refused, so that its refusal is not matched as a state."""
    seen = [*(step.observation for step in episode.steps), episode.final_observation or ""]
    steps = (
        replace(step, valid=False) if as_text(answer).lstrip().startswith(_REFUSAL) else step
        for step, answer in zip(episode.steps, seen[1:], strict=True)
    )
    return replace(episode, steps=tuple(steps))


def _step(observation: Content, turn: Utterance, is_greeting: bool) -> Step:
    thinking, closed, text = as_text(turn.content).partition("</think>")
    if not closed:
        thinking, text = "", thinking
    thoughts = [turn.reasoning, thinking.replace("<think>", "", 1)]
    calls = list(turn.calls)
    if not calls and "<tool_call>" in text and (calls := read_calls(text)):
        text = re.sub(r"<tool_call>.*?</tool_call>", "", text, flags=re.DOTALL)
    if calls:
        thoughts.append(text)
    return Step(
        observation,
        write_calls(calls) if calls else text.strip(),
        actor=turn.actor or (SCRIPT if is_greeting else None),
        thought="\n".join(filter(None, map(str.strip, thoughts))),
    )


def _is_failure(turn: Utterance, step: Step) -> bool:
    if turn.failed:
        return True
    # Some logs hand a tool's result back as the user's words.
    says_error = isinstance(turn.content, str) and bool(FAILURE.match(turn.content))
    return says_error and (turn.role == "tool" or bool(read_calls(step.action)))
