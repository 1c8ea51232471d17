"""Turning an observation from a log into chat messages, with the roles that the log gives."""

from collections.abc import Sequence
from itertools import groupby

from saltus.engine.chat.tool_syntax import Message, as_message
from saltus.envs.log import Recorded
from saltus.records import Content, as_text, images_in, joined
from saltus.rollout.replies import tool_messages
from saltus.toolcalls import read_calls, write_results

_LAST_TURN = 99_999
"""Calls that are only context are numbered down from here, so that their ids are not those of a step."""


def as_recorded(history: Sequence[Message], observation: Recorded) -> list[Message]:
    messages: list[Message] = []
    for role, run in groupby(observation.turns, lambda turn: turn.role):
        contents = [turn.content for turn in run]
        if role == "tool":
            messages += _results([*history, *messages], contents)
        elif role == "calls":
            for action in contents:
                messages.append(as_message("", read_calls(as_text(action)), _LAST_TURN - len(messages)))
        elif role == "assistant":
            messages += [{"role": role, "content": content} for content in contents]
        else:  # Many templates refuse two messages in a row with one role.
            earlier = [messages.pop()["content"]] if messages and messages[-1]["role"] == role else []
            messages.append({"role": role, "content": joined([*earlier, *contents])})
    return messages


def _results(history: Sequence[Message], results: Sequence[Content]) -> list[Message]:
    """Return tool messages. Templates refuse images there, and results with no call: those are the user's."""
    calls = history[-1].get("tool_calls", ()) if history else ()
    texts = ["".join(part for part in result if isinstance(part, str)) for result in results]
    images = tuple(image for result in results for image in images_in(result))
    if len(calls) != len(results):
        return [{"role": "user", "content": joined([write_results(texts), images])}]
    return tool_messages(calls, texts, images)
