"""The tokens that the model was shown, as calls, so that a term can score them as it scores replies."""

from collections.abc import Iterator, Sequence

from saltus.engine.tree import shared_length
from saltus.objectives.examples import Example
from saltus.records import DEMONSTRATED, FORCED, Call, Episode, Ids

OBSERVED = "observed."


def observed_examples(episodes: Sequence[Episode], kind: str) -> list[Example]:
    """Each token counts once, in the prompt that adds it, and all count alike."""
    found = [(n, turn, call) for n, episode in enumerate(episodes) for turn, call in _shown(episode, kind)]
    total = sum(len(call.scored) for _, _, call in found)
    return [
        Example([call], [0.0] * size, [float("nan")] * size, 1 / total, 1.0, number, turn)
        for number, turn, call in found
        if (size := len(call.scored))
    ]


def _shown(episode: Episode, kind: str) -> Iterator[tuple[int, Call]]:
    calls = [(turn, call) for turn, step in enumerate(episode.steps) for call in step.calls]
    images = kind == "images" or (kind == "auto" and any(min(call.prompt) < 0 for _, call in calls))
    earlier: list[Ids] = []
    for turn, call in calls:
        start = max([1, *(shared_length(ids, call.prompt) for ids in earlier)])
        earlier.append(call.prompt + call.reply)
        if images or turn:  # The first prompt's text is the task, and no observation.
            added = call.prompt[start:]
            origins = "".join(DEMONSTRATED if (token < 0) == images else FORCED for token in added)
            yield turn, Call(call.prompt[:start], added, origins)
