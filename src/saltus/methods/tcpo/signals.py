"""Signals from playing a step again."""

import math
from collections import defaultdict
from statistics import fmean

from pydantic import NonNegativeInt, PositiveInt

from saltus.declarations import declare
from saltus.errors import SaltusError
from saltus.records import Episode
from saltus.rollout.attempts import Fork, branch
from saltus.signals.stage import Means


@declare(needs=["resampling"])
def counterfactual(
    episodes: list[Episode], means: Means, turns: NonNegativeInt = 5, tries: PositiveInt = 4
) -> list[list[float]]:
    """The step's `score`, less the mean of fresh tries from the same history.

    Only an episode's `turns` most surprising steps are tried again. The others get 0.
    """
    if not all("score" in step.signals for episode in episodes for step in episode.steps if step.valid):
        raise SaltusError('it needs a verifier: have step return Outcome(signals={"score": ...})')
    places = [
        (number, at, name)
        for number, episode in enumerate(episodes)
        for at in sorted(range(len(episode.steps)), key=lambda at: -episode.steps[at].surprise)[:turns]
        for name in range(tries)
    ]
    attempts = [
        branch(means.tasks[episodes[number].task_id], Fork(episodes[number], at, turns=1), name)
        for number, at, name in places
    ]
    leads: dict[tuple[int, int], list[float]] = defaultdict(list)
    for (number, at, _), again in zip(places, means.arena.play(attempts), strict=True):
        scores = [step.signals.get("score", 0) for step in (episodes[number].steps[at], *again.steps[at:])]
        found = leads[number, at]
        if not again.broken and len(scores) == 2:
            found.append(scores[0] - scores[1])
    # Where every try broke there is no verdict, which is not a lead of 0.
    means_of = {place: fmean(found) if found else math.nan for place, found in leads.items()}
    return [
        [means_of.get((number, at), 0.0) for at in range(len(episode.steps))]
        for number, episode in enumerate(episodes)
    ]
