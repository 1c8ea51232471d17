"""ReAct transcripts: one text, in which lines start with `> `, or with `Thought:`, `Action:` and so on."""

import re
from collections.abc import Iterator
from typing import Any

from saltus.logs import containers, fields
from saltus.logs.formats.turns import Utterance, conversation, with_refusals
from saltus.logs.options import Options
from saltus.logs.scan import Format, Record, Scan
from saltus.logs.values import as_string, expected
from saltus.records import Episode
from saltus.toolcalls import ToolCall

_TEXTS = ("traj", "trajectory", containers.TEXT, "text", "trace", "scratchpad")
_PROMPT = re.compile(r"^>(?: (.*))?$", re.MULTILINE)
_LABEL = re.compile(r"^(Thought|Action Input|Action|Act|Observation|Obs|Final Answer) ?\d*:", re.MULTILINE)
_ACTIONS = ("Action", "Act", "Final Answer")
_NOTE = re.compile(r"think|thought|actionpath", re.IGNORECASE)


def _path(record: dict[str, Any], options: Options) -> str | None:
    return options.messages_field or fields.first(record, _TEXTS)


def _is_labelled(text: str) -> bool:
    return any(label[1] in _ACTIONS for label in _LABEL.finditer(text))


def _recognises(record: dict[str, Any], options: Options) -> bool:
    text = fields.get(record, _path(record, options))
    return isinstance(text, str) and (_is_labelled(text) or bool(_PROMPT.search(text)))


def _episode(record: Record, scan: Scan) -> Episode:
    path = _path(record.value, scan.options) or "traj"
    fields.require(record.value, path, "--messages-field")
    text = fields.get(record.value, path)
    if not isinstance(text, str):
        raise expected("a transcript", text).within(path)
    scan.use("transcript", path)
    text = text.replace("\r\n", "\n")
    return with_refusals(conversation(_labelled(text) if _is_labelled(text) else _prompted(text)))


def _prompted(text: str) -> Iterator[Utterance]:
    """Parse a transcript in which each action follows a `> ` prompt."""
    opening, *rest = _PROMPT.split(text)
    yield Utterance("user", opening.strip())
    thoughts: list[str] = []
    for line, answer in zip(rest[::2], map(str.strip, rest[1::2]), strict=True):
        line = as_string(line).strip()
        if _NOTE.match(line):
            thoughts += filter(None, [line, answer])  # The answer to a thought, such as "OK.", is no state.
            continue
        yield Utterance("assistant", line, reasoning="\n".join(thoughts))
        thoughts = []
        if answer:
            yield Utterance("user", answer)
    yield Utterance("afterthought", "\n".join(thoughts))


def _labelled(text: str) -> Iterator[Utterance]:
    """Parse a transcript with `Thought:`, `Action:` and `Observation:` labels."""
    opening, *rest = _LABEL.split(text)
    yield Utterance("user", opening.strip())
    sections = list(zip(rest[::2], map(str.strip, rest[1::2]), strict=True))
    thoughts: list[str] = []
    calls: tuple[ToolCall, ...] = ()
    for (label, body), (next_label, next_body) in zip(sections, [*sections[1:], ("", "")], strict=True):
        if label == "Thought":
            thoughts.append(body)
        elif label in _ACTIONS:
            calls = (ToolCall(body, fields.unpacked(next_body)),) if next_label == "Action Input" else ()
            yield Utterance("assistant", "" if calls else body, calls, "\n".join(thoughts))
            thoughts = []
        elif label != "Action Input":
            yield Utterance("tool" if calls else "user", body)
    yield Utterance("afterthought", "\n".join(thoughts))


REACT = Format("react", _recognises, _episode, (*fields.TASK, "name"))
