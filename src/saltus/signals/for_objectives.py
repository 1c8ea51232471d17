"""Signals that loss terms and methods with a critic read."""

import itertools
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from saltus.declarations import declare
from saltus.records import Call, Episode, as_text
from saltus.rollout.played import calls_of
from saltus.signals.stage import Means

ByToken = list[list[list[float]]]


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


@declare(needs=["value"])
def value(episodes: list[Episode], means: Means) -> Sequence[Sequence[object]]:
    """The critic's value of the state before each token."""
    return means.critic.score(episodes)


@declare(needs=["lead"])
def lead(episodes: list[Episode], means: Means) -> Sequence[Sequence[object]]:
    """By how much the critic thinks the step's action better than its state."""
    return means.critic.score(episodes)


def numbered(episode: Episode) -> str:
    lines = [episode.system or ""]
    for number, step in enumerate(episode.steps, 1):
        lines += [f"Seen: {as_text(step.observation)}", f"Step {number}: {step.action}"]
    return "\n".join([*lines, f"Seen: {as_text(episode.final_observation or '')}"]).lstrip()


def step_numbers(episode: Episode) -> list[str]:
    return [str(number) for number in range(1, len(episode.steps) + 1)]
