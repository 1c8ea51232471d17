"""The signal `counterfactual`: a step is resampled from the same history, and its scores compared."""

import math
from statistics import fmean

from pydantic import NonNegativeInt, PositiveInt

from saltus.declarations import declare
from saltus.errors import SaltusError
from saltus.records import Episode
from saltus.rollout.attempts import Fork, branch
from saltus.signals.means import Means


@declare(needs=["resampling"])
def counterfactual(
    episodes: list[Episode], means: Means, turns: NonNegativeInt = 5, tries: PositiveInt = 4
) -> list[list[float]]:
    """The step's `score`, less the mean score of `tries` resamples of it from the same history.

    Only the `turns` steps of an episode with the lowest mean log-probability are resampled. The others get 0.
    """
    if not all("score" in step.signals for episode in episodes for step in episode.steps if step.valid):
        raise SaltusError('it needs a verifier: have step return Outcome(signals={"score": ...})')
    resamples = [
        (i, t, sample)
        for i, episode in enumerate(episodes)
        for t in sorted(range(len(episode.steps)), key=lambda t: -episode.steps[t].surprise)[:turns]
        for sample in range(tries)
    ]
    attempts = [
        branch(means.tasks[episodes[i].task_id], Fork(episodes[i], t, turns=1), sample)
        for i, t, sample in resamples
    ]
    differences: dict[tuple[int, int], list[float]] = {(i, t): [] for i, t, _ in resamples}
    for (i, t, _), resampled in zip(resamples, means.arena.play(attempts), strict=True):
        scores = [step.signals.get("score", 0) for step in (episodes[i].steps[t], *resampled.steps[t:])]
        if not resampled.broken and len(scores) == 2:
            differences[i, t].append(scores[0] - scores[1])
    # Where every resample broke, the difference is unknown, and not 0.
    averages = {step: fmean(values) if values else math.nan for step, values in differences.items()}
    return [[averages.get((i, t), 0.0) for t in range(len(e.steps))] for i, e in enumerate(episodes)]
