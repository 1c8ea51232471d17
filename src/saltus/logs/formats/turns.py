"""From what was said, in order, to steps. Every conversational format ends here."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Literal

from saltus.logs.marks import untrainable
from saltus.logs.scan import SCRIPT
from saltus.logs.speakers import TEXT_REPLIES, Turn, with_turns
from saltus.records import Content, Episode, Step, as_text, images_in, joined
from saltus.toolcalls import FAILURE, TOOL_ERROR, ToolCall, read_calls, read_results, write_calls

_REFUSAL = "Nothing happens"  # How text games answer an action that they cannot parse or allow.


@dataclass(frozen=True, slots=True)
class Utterance:
    """The fields that are not compared or shown do not change what was said."""

    role: Literal["system", "user", "tool", "environment", "assistant", "afterthought"]
    """An environment answers a reply that is plain text. An afterthought is reasoning with no action."""
    content: Content = ""
    calls: tuple[ToolCall, ...] = ()
    reasoning: str = ""
    failed: bool = False
    """The log flags this result as an error."""
    actor: str | None = None
    ids: tuple[str, ...] = field(default=(), compare=False, repr=False)
    """Of each call, or of the one call that a result answers. Empty where the log has none."""
    name: str = field(default="", compare=False, repr=False)
    """For a result: the name of its tool, or an id that may be its call's."""
    fault: str | None = field(default=None, compare=False, repr=False)
    """Why it cannot be trained on."""


def conversation(turns: Iterable[Utterance]) -> Episode:
    """A step for each assistant turn. The episode has no task yet."""
    system: list[str] = []
    steps: list[Step] = []
    seen: list[list[Turn]] = []
    arrived: list[Utterance] = []
    faults: list[str | None] = []
    replies = [Utterance("assistant")]
    for turn in turns:
        if turn.role == "assistant":
            replies[-1] = _as_answered(replies[-1], arrived)
            heard, fault = _in_order(replies[-1], arrived)
            faults += [*(other.fault for other in arrived), fault, turn.fault]
            replies.append(reply := _parsed(turn))
            steps.append(_step(reply, is_greeting=not steps and not arrived and not reply.calls))
            seen.append(heard if seen else [other for other in heard if other.content])
            arrived = []
        elif turn.role == "afterthought":
            if steps and turn.content:
                steps[-1] = replace(steps[-1], thought=as_text(joined([steps[-1].thought, turn.content])))
        elif turn.role == "system" and not steps:
            system.append(as_text(turn.content))
            faults += [turn.fault, "the system prompt has an image" if images_in(turn.content) else None]
        else:
            if steps and _is_failure(turn, steps[-1]):
                steps[-1] = replace(steps[-1], signals={TOOL_ERROR: 1})
            arrived.append(turn)
    final = joined(turn.content for turn in _in_order(replies[-1], arrived)[0]) if arrived else None
    episode = Episode("", tuple(steps), final, system="\n".join(system) if system else None)
    if alike := [r.content for r in replies if not r.calls and read_calls(as_text(r.content))]:
        episode = replace(episode, metadata={TEXT_REPLIES: True})
        if any(reply.calls for reply in replies):
            faults.append(f"the reply {alike[0]!r:.60} cannot be told from a tool call; reword it")
    return untrainable(with_turns(episode, seen), next(filter(None, faults), None))


def with_refusals(episode: Episode) -> Episode:
    """Mark the actions that a text game refused, so that its refusal is not matched as a state."""
    seen = [*(step.observation for step in episode.steps), episode.final_observation or ""]
    steps = (
        replace(step, valid=False) if as_text(answer).lstrip().startswith(_REFUSAL) else step
        for step, answer in zip(episode.steps, seen[1:], strict=True)
    )
    return replace(episode, steps=tuple(steps))


def _parsed(turn: Utterance) -> Utterance:
    """With the reasoning and the calls that its text holds taken out of it."""
    thinking, closed, text = as_text(turn.content).partition("</think>")
    if not closed:
        thinking, text = "", thinking
    thoughts = [turn.reasoning, thinking.replace("<think>", "", 1)]
    calls = turn.calls
    if not calls and "<tool_call>" in text and (calls := tuple(read_calls(text))):
        text = re.sub(r"<tool_call>.*?</tool_call>", "", text, flags=re.DOTALL)
    if calls:
        thoughts.append(text)
    reasoning = "\n".join(filter(None, map(str.strip, thoughts)))
    return replace(turn, content=text.strip(), calls=calls, reasoning=reasoning)


def _step(reply: Utterance, is_greeting: bool) -> Step:
    action = write_calls(reply.calls) if reply.calls else as_text(reply.content)
    return Step("", action, actor=reply.actor or (SCRIPT if is_greeting else None), thought=reply.reasoning)


def _as_answered(reply: Utterance, arrived: Sequence[Utterance]) -> Utterance:
    """A reply such as `find({"id": 7})` is a call if a tool answers it."""
    if reply.calls or not any(turn.role == "tool" for turn in arrived):
        return reply
    return replace(reply, calls=tuple(read_calls(as_text(reply.content))))


def _in_order(reply: Utterance, arrived: Sequence[Utterance]) -> tuple[list[Turn], str | None]:
    """What followed a reply, with the results in the order of its calls; and any that do not fit them."""
    fault = None
    if reply.calls:
        arrived = [part for turn in arrived for part in _untagged(turn)]
        results = [turn for turn in arrived if turn.role == "tool"]
        if ordered := _by_call(reply, results):
            arrived = [ordered.pop(0) if turn.role == "tool" else turn for turn in arrived]
        elif results:
            names = ", ".join(call.name for call in reply.calls)
            fault = f"the calls of {names:.60} do not have one result each; check each tool_call_id"
    heard = [Turn(turn.role if turn.role in ("system", "tool") else "user", turn.content) for turn in arrived]
    return heard, fault


def _untagged(turn: Utterance) -> list[Utterance]:
    """Some logs put all results in one message, each in `<tool_response>` tags."""
    if turn.role == "system" or any(turn.ids) or not isinstance(turn.content, str):
        return [turn]
    results, rest = read_results(turn.content.lstrip())
    if not results or (rest.strip() and turn.role != "user"):
        return [turn]
    said = [Utterance("user", rest.strip())] if rest.strip() else []
    return [*(Utterance("tool", result, name=turn.name * (len(results) == 1)) for result in results), *said]


def _by_call(reply: Utterance, results: Sequence[Utterance]) -> list[Utterance] | None:
    """By id, or else by the tool's name, or else in order. None unless each call gets one result."""
    if len(results) != len(reply.calls):
        return None
    names = [call.name for call in reply.calls]

    def fitting(result: Utterance) -> list[int]:
        if any(result.ids) and any(reply.ids):
            return [at for at, id in enumerate(reply.ids) if id == result.ids[0]]
        labels = reply.ids if result.name and result.name in reply.ids else names
        return [at for at, label in enumerate(labels) if label == result.name] or list(range(len(names)))

    placed: dict[int, Utterance] = {}
    for places, result in sorted(((fitting(one), one) for one in results), key=lambda pair: len(pair[0])):
        if (at := next((at for at in places if at not in placed), None)) is None:
            return None
        placed[at] = result
    return [placed[at] for at in range(len(names))]


def _is_failure(turn: Utterance, step: Step) -> bool:
    if turn.failed:
        return True
    # Some logs hand a tool's result back as the user's words.
    says_error = isinstance(turn.content, str) and bool(FAILURE.match(turn.content))
    return says_error and (turn.role in ("tool", "environment") or bool(read_calls(step.action)))
