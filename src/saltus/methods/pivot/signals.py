"""The step signal of the method `pivot`."""

import math
from functools import partial

from saltus.credit.steps import succeeded
from saltus.engine.prompt_hints import with_hint
from saltus.records import Episode, as_text
from saltus.rollout.played import edited
from saltus.signals.for_objectives import ByToken, by_token, numbered, step_numbers
from saltus.signals.judges import Question
from saltus.signals.stage import Means

FAILURES = ("wrong move", "invalid action", "going in circles", "stopped early", "misread the task")


def hindsight(episodes: list[Episode], means: Means) -> ByToken:
    """In a failed episode, each token's log-probability once the judge has said where and how it failed."""
    engine, failed = (
        means.arena.engine,
        [at for at, episode in enumerate(episodes) if succeeded(episode) is False],
    )
    forms = [
        (
            f"{numbered(episodes[at])}\nThis failed. Find the first step that could not be made good.",
            [Question("Step", step_numbers(episodes[at])), Question("Failure", FAILURES)],
        )
        for at in failed
    ]
    hints = {}
    for at, answers in zip(failed, means.verdicts(forms), strict=True):
        if answers:
            [[number], [failure]], episode = answers, episodes[at]
            seen = [*(step.observation for step in episode.steps), episode.final_observation or ""]
            around = "\n".join(map(as_text, seen[max(0, int(number) - 2) : int(number) + 1]))
            hints[at] = f"An earlier try failed at step {number}: {failure}. Around it was seen:\n{around}"
    told = {at: edited(episodes[at], partial(with_hint, engine.template, hint=hints[at])) for at in hints}
    told = {at: episode for at, episode in told.items() if means.fits(episode)}
    found = dict(
        zip(told, by_token(list(told.values()), lambda calls: engine.score(calls).logprobs), strict=True)
    )
    return [
        found.get(at) or [[math.nan] * sum(len(call.reply) for call in step.calls) for step in episode.steps]
        for at, episode in enumerate(episodes)
    ]
