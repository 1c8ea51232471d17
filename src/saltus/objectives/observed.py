"""Turns the tokens of observations into examples, so that a term can score them as it scores replies."""

import math
from collections.abc import Iterator, Sequence

from saltus.engine.tree import shared_length
from saltus.objectives.examples import Example
from saltus.records import DEMONSTRATED, FORCED, Call, Episode, Ids

OBSERVED = "observed."


def observed_examples(episodes: Sequence[Episode], kind: str) -> list[Example]:
    """Each token counts once, in the first prompt that has it, and all tokens have the same weight."""
    calls = [(i, turn, call) for i, episode in enumerate(episodes) for turn, call in _observed(episode, kind)]
    total = sum(len(call.scored) for _, _, call in calls)
    return [
        Example([call], [0.0] * len(call.scored), [math.nan] * len(call.scored), 1 / total, 1.0, i, turn)
        for i, turn, call in calls
        if call.scored
    ]


def _observed(episode: Episode, kind: str) -> Iterator[tuple[int, Call]]:
    """Yield each turn with a call whose "reply" is what its prompt adds. Image tokens have negative ids."""
    calls = [(turn, call) for turn, step in enumerate(episode.steps) for call in step.calls]
    images = kind == "images" or (kind == "auto" and any(min(call.prompt) < 0 for _, call in calls))
    earlier: list[Ids] = []
    for turn, call in calls:
        start = max([1, *(shared_length(ids, call.prompt) for ids in earlier)])
        earlier.append(call.prompt + call.reply)
        if images or turn:  # The text of the first prompt is the task, not an observation.
            added = call.prompt[start:]
            origins = "".join(DEMONSTRATED if (token < 0) == images else FORCED for token in added)
            yield turn, Call(call.prompt[:start], added, origins)
