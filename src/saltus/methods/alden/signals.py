"""ALDEN's penalty on the tokens of a query that repeats an earlier one."""

from collections.abc import Sequence

import numpy as np
from pydantic import NonNegativeFloat

from saltus.credit.contract import Floats
from saltus.engine.prompt_hints import span_of
from saltus.engine.template import CLOSE, Template
from saltus.records import Episode, Ids, Step
from saltus.signals.stage import Means

LONGEST = 3


def repeats(
    episodes: list[Episode], means: Means, command: str = "search", penalty: NonNegativeFloat = 0.3
) -> list[list[Floats]]:
    """A reward for each token: minus `penalty` times the query's overlap, shared among its repeated parts.

    A query is what follows `command` on an action's first line.
    """
    found: list[list[Floats]] = []
    for episode in episodes:
        earlier: list[Ids] = []
        found.append([])
        for step in episode.steps:
            found[-1].append(rewards := np.zeros(sum(len(call.reply) for call in step.calls)))
            if located := _query(means.arena.engine.template, step, command):
                start, query = located
                rewards[start : start + len(query)] -= penalty * repeated_share(query, earlier)
                earlier.append(query)
    return found


def repeated_share(query: Ids, earlier: Sequence[Ids]) -> Floats:
    """By the longest n-grams, up to 3, that recur. It sums to their largest share in one earlier query."""
    covered = np.zeros(len(query))
    for n in range(min(LONGEST, len(query)), 0, -1):
        own, others = _grams(query, n), [set(_grams(other, n)) for other in earlier]
        for at, gram in enumerate(own):
            covered[at : at + n] += any(gram in other for other in others)
        if covered.any():
            return max(len(other & set(own)) for other in others) / len(set(own)) * covered / covered.sum()
    return covered


def _grams(ids: Ids, n: int) -> list[Ids]:
    return [ids[at : at + n] for at in range(len(ids) - n + 1)]


def _query(template: Template, step: Step, command: str) -> tuple[int, Ids] | None:
    """Its ids, and where they start among the step's reply tokens."""
    action = step.action.strip().partition("\n")[0].rstrip()
    words = action[len(command) :].lstrip(":").strip()
    if not (step.valid and step.calls and words and action.lower().startswith(command.lower())):
        return None
    reply, text = step.calls[-1].reply, step.calls[-1].text
    begins = text.find(action, text.find(CLOSE) + 1)
    at = begins + len(action) - len(words) if begins >= 0 else text.rfind(words)
    if at < 0:  # The agent wrote it, and not the model.
        return None
    span = span_of(template, reply, at, at + len(words))
    return sum(len(call.reply) for call in step.calls[:-1]) + span.start, reply[span]
