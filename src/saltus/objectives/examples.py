"""Turns episodes and their credit into training examples, each with its weight in the aggregated loss."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from saltus.credit import Credit
from saltus.errors import SaltusError
from saltus.records import DEMONSTRATED, Call, Episode

Aggregation = Literal[
    "token_mean", "step_mean", "turn_mean", "episode_mean", "episode_sum", "episode_constant", "constant"
]


@dataclass(frozen=True, slots=True)
class Example:
    """An example is one step of an episode. Its lists have an entry for each scored token."""

    calls: list[Call]
    advantages: list[float]
    old_logprobs: list[float]
    """The sampler's log-probabilities, or NaN for a token that was not sampled."""
    weight: float
    """The weight of each token in the loss, with the aggregation's denominator included."""
    clip_scale: float
    episode: int
    turn: int


def examples_of(
    batch: Sequence[tuple[Episode, Credit]], aggregation: Aggregation, invalid_penalty: float, length: int = 1
) -> list[Example]:
    """Make an example of each step that has a scored token.

    Denominators come from the whole batch, so that no split into micro-batches can change the gradient.
    Demonstrations and sampled episodes are each averaged among themselves.
    """
    sizes = [[sum(len(call.scored) for call in step.calls) for step in episode.steps] for episode, _ in batch]
    demonstrations, sampled = Counter[str](), Counter[str]()
    totals = [demonstrations if _is_demonstration(episode) else sampled for episode, _ in batch]
    for total, step_sizes in zip(totals, sizes, strict=True):
        total.update(tokens=sum(step_sizes), steps=sum(map(bool, step_sizes)), episodes=int(any(step_sizes)))
    examples = []
    for i, (episode, credit) in enumerate(batch):
        total, tokens, turns = totals[i], sum(sizes[i]), sum(map(bool, sizes[i]))
        for turn, (step, size) in enumerate(zip(episode.steps, sizes[i], strict=True)):
            if not size:
                continue
            denominator = {
                "token_mean": total["tokens"],
                "step_mean": total["steps"] * size,
                "episode_mean": total["episodes"] * tokens,
                "turn_mean": total["episodes"] * turns * size,
                "episode_sum": total["episodes"],
                "episode_constant": total["episodes"] * length,
                "constant": length,
            }[aggregation]
            penalty = 0.0 if step.valid else invalid_penalty
            advantages = [advantage - penalty for advantage in _token_advantages(credit, turn, size)]
            calls = [call for call in step.calls if call.scored]
            logprobs = [
                call.logprobs[t] if call.logprobs else math.nan for call in calls for t in call.scored
            ]
            weight = 1.0 if credit.weights is None else float(credit.weights[turn])
            clip_scale = 1.0 if credit.clip_scales is None else float(credit.clip_scales[turn])
            examples.append(Example(calls, advantages, logprobs, weight / denominator, clip_scale, i, turn))
    return examples


def _is_demonstration(episode: Episode) -> bool:
    return any(DEMONSTRATED in call.origins for step in episode.steps for call in step.calls)


def _token_advantages(credit: Credit, turn: int, size: int) -> list[float]:
    advantages = None if credit.token_advantages is None else credit.token_advantages[turn]
    if advantages is None:
        return [float(credit.advantages[turn])] * size
    if len(advantages) != size:
        raise SaltusError(
            f"the estimator gave {len(advantages)} token advantages for a step of {size} scored tokens"
        )
    return advantages.tolist()
