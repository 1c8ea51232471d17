"""Editing the prompt of a recorded call at the level of tokens, while its reply keeps its ids."""

import bisect
from dataclasses import replace

from saltus.engine.chat.template import Template
from saltus.engine.tree import shared_length
from saltus.records import Call, Ids


def with_hint(template: Template, call: Call, hint: str) -> Call:
    """Insert a hint at the start of the first message. The old log-probabilities are dropped as stale."""
    mark, question = "\N{SNOWMAN}", {"role": "user", "content": "?"}
    probes = ([{"role": "system", "content": mark}, question], [{**question, "content": mark}])
    headers = (template.encode(template.render(probe).partition(mark)[0], opening=True) for probe in probes)
    # Tools can change a header part way. Then the hint goes where it changes.
    matches = [(shared_length(header, call.prompt), len(header)) for header in headers]
    _, start = max((shared == length, shared) for shared, length in matches)
    ids = template.encode(template.escape(f"{hint}\n\n"))
    return replace(call, prompt=call.prompt[:start] + ids + call.prompt[start:], logprobs=())


def span_of(template: Template, ids: Ids, start: int, end: int) -> slice:
    """Find the fewest tokens that cover the characters from `start` to `end` of the decoded text."""

    def begun(count: int) -> int:
        return len(template.decode(ids[:count]))

    def finished(count: int) -> int:  # A character's bytes may lie in several tokens.
        return len(template.decode(ids[:count]).rstrip("\N{REPLACEMENT CHARACTER}"))

    counts = range(len(ids) + 1)
    return slice(bisect.bisect(counts, start, key=begun) - 1, bisect.bisect_left(counts, end, key=finished))


def replace_last(template: Template, ids: Ids, old: str, new: str) -> Ids | None:
    """Replace the last `old` in the text of `ids` with `new`, or return `None` if it is not there."""
    start = template.decode(ids).rfind(old)
    if start < 0:
        return None
    span = span_of(template, ids, start, start + len(old))
    words = template.decode(ids[: span.stop])[len(template.decode(ids[: span.start])) :]
    return ids[: span.start] + template.encode(template.escape(words.replace(old, new))) + ids[span.stop :]
