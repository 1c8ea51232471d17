"""Changing what a recorded call was told, while its reply stays id for id."""

import bisect
from dataclasses import replace

from saltus.engine.template import Template
from saltus.engine.tree import shared_length
from saltus.records import Call, Ids


def with_hint(template: Template, call: Call, hint: str) -> Call:
    """The hint opens the first message. The old log-probabilities no longer hold, and are dropped."""
    mark, ask = "\N{SNOWMAN}", {"role": "user", "content": "?"}
    probes = ([{"role": "system", "content": mark}, ask], [{**ask, "content": mark}])
    headers = (template.encode(template.render(probe).partition(mark)[0], opening=True) for probe in probes)
    # Tools can change a header part way. Then the hint goes where it changes.
    _, at = max(((shared := shared_length(own, call.prompt)) == len(own), shared) for own in headers)
    said = template.encode(template.escape(f"{hint}\n\n"))
    return replace(call, prompt=call.prompt[:at] + said + call.prompt[at:], logprobs=())


def span_of(template: Template, ids: Ids, start: int, end: int) -> slice:
    """The fewest tokens that hold those characters of the decoded text."""

    def begun(count: int) -> int:
        return len(template.decode(ids[:count]))

    def finished(count: int) -> int:  # A character's bytes may lie in several tokens.
        return len(template.decode(ids[:count]).rstrip("\N{REPLACEMENT CHARACTER}"))

    places = range(len(ids) + 1)
    return slice(bisect.bisect(places, start, key=begun) - 1, bisect.bisect_left(places, end, key=finished))


def with_words(template: Template, ids: Ids, old: str, new: str) -> Ids | None:
    """With the last `old` replaced; `None` if it is not there."""
    if (at := template.decode(ids).rfind(old)) < 0:
        return None
    span = span_of(template, ids, at, at + len(old))
    words = template.decode(ids[: span.stop])[len(template.decode(ids[: span.start])) :]
    return ids[: span.start] + template.encode(template.escape(words.replace(old, new))) + ids[span.stop :]
