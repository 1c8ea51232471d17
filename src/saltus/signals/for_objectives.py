"""Signals that loss terms and methods with a critic read."""

import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import partial
from statistics import fmean

import torch
from torch import Tensor

from saltus.credit.steps import succeeded
from saltus.engine.editing import with_hint
from saltus.records import Call, Episode, as_text
from saltus.rollout.played import calls_of, edited
from saltus.signals.judges import Question
from saltus.signals.stage import Means

ByToken = list[list[list[float]]]
FAILURES = ("wrong move", "invalid action", "going in circles", "stopped early", "misread the task")


def by_token(episodes: Sequence[Episode], score: Callable[[list[Call]], Tensor]) -> ByToken:
    """`score` gives a number for each scored token. The others get 0."""
    with torch.no_grad():
        found = iter(score(calls_of(*episodes)).tolist())

    def spread(call: Call) -> list[float]:
        values = dict(zip(call.scored, found, strict=False))
        return [values.get(at, 0.0) for at in range(len(call.reply))]

    return [[[*itertools.chain(*map(spread, step.calls))] for step in episode.steps] for episode in episodes]


def rescored(episodes: list[Episode], means: Means) -> ByToken:
    """The trainer's own log-probabilities before the update, which a sampler's may differ from."""
    return by_token(episodes, lambda calls: means.arena.engine.score(calls).logprobs)


def usual_entropy(episodes: list[Episode], means: Means) -> list[list[float]]:
    """For the step's turn, the mean entropy of a token, averaged over the updates so far."""
    with torch.no_grad():
        entropies = means.arena.engine.score(calls_of(*episodes), entropy=True).entropies
    assert entropies is not None
    turns = (
        k for e in episodes for k, step in enumerate(e.steps) for call in step.calls for _ in call.scored
    )
    now, history = defaultdict(list), means.memory.setdefault("entropies", {})
    for turn, value in zip(turns, entropies.tolist(), strict=True):
        now[str(turn)].append(value)
    for name, values in now.items():
        total, count = history.get(name, (0.0, 0))
        history[name] = [total + fmean(values), count + 1]
    usual = {int(name): total / count for name, (total, count) in history.items()}
    return [[usual.get(turn, 0.0) for turn in range(len(episode.steps))] for episode in episodes]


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


def value(episodes: list[Episode], means: Means) -> Sequence[Sequence[object]]:
    """The critic's value of the state before each token."""
    return means.critic(episodes)


def lead(episodes: list[Episode], means: Means) -> Sequence[Sequence[object]]:
    """By how much the critic thinks the step's action better than its state."""
    return means.critic(episodes)


def numbered(episode: Episode) -> str:
    lines = [episode.system or ""]
    for number, step in enumerate(episode.steps, 1):
        lines += [f"Seen: {as_text(step.observation)}", f"Step {number}: {step.action}"]
    return "\n".join([*lines, f"Seen: {as_text(episode.final_observation or '')}"]).lstrip()


def step_numbers(episode: Episode) -> list[str]:
    return [str(number) for number in range(1, len(episode.steps) + 1)]
